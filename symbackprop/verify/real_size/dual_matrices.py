"""The matrix primitives on stacks of dual numbers, by plain elimination."""

from operator import itemgetter
from typing import Any

import numpy as np

from symbackprop.verify.real_size import dual
from symbackprop.verify.real_size.dual import Number, get_primal, map_linear


def evaluate_matrix_primitive(name: str, matrix: Number, right: Number = None) -> Number:
    """Return the primitive `name` of the stack `matrix`. `right` has the columns for `solve`."""
    shape = get_primal(matrix).shape
    if name == "cholesky":
        return _factor_cholesky(matrix)
    if right is None:
        width = shape[-1] if name in ("inv", "adjugate") else 0
        right = np.broadcast_to(np.eye(shape[-1], width), (*shape[:-1], width))
    solution, pivots, sign = _solve_by_elimination(matrix, right)
    if name in ("solve", "inv"):
        return solution
    logarithm: Number = 0.0
    for pivot in pivots:
        pivot_sign = np.sign(get_primal(pivot))
        term = dual.apply_primitive("log", dual.multiply(pivot_sign, pivot))
        logarithm, sign = dual.add(logarithm, term), sign * pivot_sign
    if name == "logdet":
        return map_linear(itemgetter((..., 0, 0)), logarithm)
    determinant = dual.multiply(sign, dual.apply_primitive("exp", logarithm))
    if name == "det":
        return map_linear(itemgetter((..., 0, 0)), determinant)
    return dual.multiply(determinant, solution)


def _take_block(x: Number, rows: slice, columns: slice) -> Number:
    """Return the block at `rows` and `columns` of each matrix in `x`."""
    return map_linear(itemgetter((..., rows, columns)), x)


def _pad_columns(x: Number, before: int, after: int) -> Number:
    """Return `x` with `before` and `after` columns of zeros."""
    return map_linear(lambda a: np.pad(a, [(0, 0)] * (a.ndim - 1) + [(before, after)]), x)


def _solve_by_elimination(matrix: Number, right: Number) -> tuple[Number, list[Number], Any]:
    """Return X such that `matrix` X equals `right`, the pivots, and the sign of the row swaps."""
    *stack, size, width = get_primal(right).shape
    rows = dual.add(_pad_columns(matrix, 0, width), _pad_columns(right, size, 0))
    pivots, sign = [], np.ones((*stack, 1, 1))
    positions = np.arange(size)[:, None]
    for step in range(size):
        best = step + np.argmax(abs(get_primal(rows)[..., step:, :1]), axis=-2, keepdims=True)
        order = np.where(positions == step, best, np.where(positions == best, step, positions))
        rows = map_linear(lambda a, order=order: np.take_along_axis(a, order, -2), rows)  # type: ignore[misc]
        sign = np.where(best == step, sign, -sign)
        column, rows = (_take_block(rows, slice(None), s) for s in (slice(1), slice(1, None)))
        pivot, row = (_take_block(x, slice(step, step + 1), slice(None)) for x in (column, rows))
        row = dual.divide(row, pivot)
        reduced = dual.add(rows, dual.multiply(dual.negate(column), row))
        rows = dual.select(positions == step, row, reduced)
        pivots.append(pivot)
    return rows, pivots, sign


def _factor_cholesky(matrix: Number) -> Number:
    """Return the lower factor of each matrix in `matrix`, by elimination without pivoting."""
    size, everything = get_primal(matrix).shape[-1], slice(None)
    factor: Number = 0.0
    for step in range(size):
        current = slice(step, step + 1)
        root = dual.apply_primitive("sqrt", _take_block(matrix, current, current))
        column = dual.divide(_take_block(matrix, everything, current), root)
        row = dual.divide(_take_block(matrix, current, everything), root)
        matrix = dual.add(matrix, dual.multiply(dual.negate(column), row))
        column = dual.select(np.arange(size)[:, None] >= step, column, 0.0)
        factor = dual.add(factor, _pad_columns(column, step, size - 1 - step))
    return factor
