"""Chains of matrix products, which can be written from either end."""

from __future__ import annotations

from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from sympy import Expr

from symbackprop.ir.array_nodes import Diagonal, MatMul, MatrixFunction, Ones, Outer, Transpose
from symbackprop.ir.matrix_forms import MatrixFact, MatrixRule
from symbackprop.ir.tensors import Index
from symbackprop.lowering.labeled_arrays import Axes, LabeledArray


class NoMatrixForm(Exception):
    """The expression has no form in matrix notation, and stays in index notation."""


class MatrixChain(NamedTuple):
    """`operands[0] @ operands[1] @ ...`, each transposed as needed to match its neighbors.

    The first of `axes` belongs to the first operand. A single operand may have any number of axes.
    """

    operands: tuple[LabeledArray, ...]
    axes: Axes

    @classmethod
    def from_array(cls, array: Expr, axes: Axes = ()) -> MatrixChain:
        """Return the chain whose only operand is `array`, labelled by `axes`."""
        return cls((LabeledArray(array, axes),), axes)

    def contract_with(self, other: MatrixChain, index: Index) -> MatrixChain:
        """Return the product with `other`, summed over `index`, which both have."""
        axes = tuple(axis for axis in self.axes + other.axes if axis != index)
        operands = self._order_from(index)[::-1] + other._order_from(index)
        return MatrixChain(operands if len(self.axes) > 1 or not axes else operands[::-1], axes)

    def scale_axis(self, index: Index, vector: Expr) -> MatrixChain:
        """Return the chain with `diag(vector)` at the end that has `index`."""
        diagonal = LabeledArray(Diagonal(vector), (index, index))
        if self.axes[0] == index:
            return MatrixChain((diagonal, *self.operands), self.axes)
        return MatrixChain((*self.operands, diagonal), self.axes)

    def build_array(self, axes: Axes, facts: list[MatrixFact]) -> Expr:
        """Return the chain as an array that broadcasts against `axes`, and append to `facts`."""
        own_axes = tuple(axis for axis in axes if axis in self.axes)
        if len(self.operands) > 1 and own_axes:
            array = build_matrix_product(self._order_from(own_axes[0]), own_axes[0], facts)
        elif len(self.operands) > 1:
            operands = min(self.operands, self.operands[::-1], key=_count_transposes)
            array = build_matrix_product(operands, None, facts)
        elif own_axes == self.axes:
            array = self.operands[0].array
        elif len(own_axes) == 2:
            array = make_transpose(self.operands[0].array)
        else:
            raise NoMatrixForm
        if len(axes) > 2 and own_axes != axes[len(axes) - len(own_axes) :]:
            raise NoMatrixForm
        return LabeledArray(array, own_axes).align_to(axes)

    def _order_from(self, index: Index) -> tuple[LabeledArray, ...]:
        """Return the operands, starting at the end that has `index`."""
        return self.operands if self.axes[0] == index else self.operands[::-1]


class _OrientedOperand(NamedTuple):
    array: Expr
    is_transposed: bool
    row_index: Index | None


def build_matrix_product(
    operands: tuple[LabeledArray, ...], row_index: Index | None, facts: list[MatrixFact]
) -> Expr:
    """Return the product of `operands`, whose rows have `row_index`. A scalar has None.

    The reason for each product and transpose is appended to `facts`.
    """
    factors: list[_OrientedOperand] = []
    for operand in operands:
        is_transposed = len(operand.axes) == 2 and operand.axes[0] != row_index
        if operand.array != make_identity(operand.axes[0].size):
            factors.append(_OrientedOperand(operand.array, is_transposed, row_index))
        row_index = operand.axes[0 if is_transposed else -1]
    for position, (left, right) in enumerate(pairwise(factors)):
        if isinstance(left.array, Diagonal) or isinstance(right.array, Diagonal):
            continue
        for factor in (left, right) if position == 0 else (right,):
            if factor.is_transposed:
                facts.append(MatrixFact(MatrixRule.TRANSPOSE, (factor.array,), right.row_index))
        if not left.is_transposed and not right.is_transposed:
            facts.append(MatrixFact(MatrixRule.PRODUCT, (left.array, right.array), right.row_index))
    if len(factors) > 1 and all(f.is_transposed and f.array == factors[0].array for f in factors):
        return Transpose(reduce(MatMul, [factor.array for factor in factors]))
    arrays = [make_transpose(f.array) if f.is_transposed else f.array for f in factors]
    return reduce(MatMul, arrays) if arrays else operands[0].array


def make_identity(size: Expr) -> Expr:
    """Return the identity matrix with `size` rows."""
    return Diagonal(Ones(size))


def _count_transposes(operands: tuple[LabeledArray, ...]) -> int:
    """Return how many transposes the scalar product of `operands` needs in this order."""
    facts: list[MatrixFact] = []
    build_matrix_product(operands, None, facts)
    return sum(fact.why is MatrixRule.TRANSPOSE for fact in facts)


def make_transpose(array: Expr) -> Expr:
    """Return the transpose of `array`, without a `Transpose` node where possible."""
    if isinstance(array, Outer):
        return Outer(array.right, array.left)
    if isinstance(array, Transpose):
        return array.operand
    is_triangle = isinstance(array, MatrixFunction) and array.name in ("tril", "triu")
    if is_triangle and isinstance(array.operand, Outer):
        name = "triu" if array.name == "tril" else "tril"
        return MatrixFunction(name, make_transpose(array.operand))
    return array if isinstance(array, Diagonal) else Transpose(array)
