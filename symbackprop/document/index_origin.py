"""Decides whether a document numbers the entries of arrays from 1, as books do, or from 0.

Layers are always numbered from 1.
"""

from collections.abc import Iterable
from itertools import chain

import sympy
from sympy import Expr

from symbackprop.derivation.running_products import find_running_products
from symbackprop.ir.equations import Equation, Scan, Statements, iterate_equations
from symbackprop.ir.matrix_calls import MatrixCall
from symbackprop.ir.nodes import Compare, Entry, Node, Reduce
from symbackprop.ir.tensors import Index, Role, Size
from symbackprop.ir.traversal import is_integer_valued, iterate_entries


def choose_index_origin(equations: Iterable[Equation]) -> int:
    """Return 1 if counting from 1 adds no offset to any of `equations`, and otherwise 0.

    It would turn the window `x[2i + m]` into `x[2i + m - 2]`, and the value `i` into `i - 1`.
    """
    return int(all(_is_shift_invariant(e.left) and _is_shift_invariant(e.body) for e in equations))


def list_index_terms(subscript: Expr) -> list[Expr]:
    """Return the indices and labels in `subscript`, without those in a label's own subscripts."""
    if isinstance(subscript, Index):
        return [subscript]
    if isinstance(subscript, Entry):
        return [subscript] if subscript.tensor.classes is not None else []
    return [term for argument in subscript.args for term in list_index_terms(argument)]


def compute_shift(subscript: Expr) -> Expr:
    """Return the increase of `subscript` when each of its indices and labels increases by 1."""
    if isinstance(subscript, Index):
        return sympy.S.One
    shifted = subscript.xreplace({term: term + 1 for term in list_index_terms(subscript)})
    return sympy.expand(shifted - subscript)


def _is_shift_invariant(expr: Expr) -> bool:
    """Return whether `expr` keeps its form when indices, labels and axes all start from 1."""
    if isinstance(expr, Entry):
        return expr.tensor.classes is None and all(map(_is_simple_subscript, expr.subscripts))
    if isinstance(expr, MatrixCall):
        are_simple = all(map(_is_simple_subscript, expr.subscripts))
        return are_simple and all(map(_is_shift_invariant, expr.operands))
    if isinstance(expr, Reduce):
        return _is_shift_invariant(expr.body)
    if isinstance(expr, Compare) and all(map(is_integer_valued, expr.args)):
        # `y == 1` names a class, which the author numbered from 0.
        has_label = any(side.has(Entry) for side in expr.args)
        shifts = {compute_shift(side) for side in expr.args}
        return shifts == {1} if has_label else shifts <= {0, 1}
    if isinstance(expr, Node):
        return all(map(_is_shift_invariant, expr.args))
    return not list_index_terms(expr)


def _is_simple_subscript(subscript: Expr) -> bool:
    """Return whether `subscript` is a constant, or shifts by 1 as `i` and `t - 1` do."""
    terms = list_index_terms(subscript)
    inner = (s for term in terms if isinstance(term, Entry) for s in term.subscripts)
    return not terms or (compute_shift(subscript) == 1 and all(map(_is_simple_subscript, inner)))


def find_layer_index(statements: Statements) -> Index | None:
    """Return the index of a loop in `statements` that ranges over layers and not over time.

    Each iteration of such a loop has its own parameters, and no input has an axis of its length.
    """
    equations = iterate_equations(statements)
    entries = (entry for e in equations for entry in chain([e.left], iterate_entries(e.body)))
    other_axes = {
        axis
        for tensor in {entry.tensor for entry in entries}
        for axis in (tensor.shape[1:] if tensor.role in (Role.PARAM, Role.VALUE) else tensor.shape)
    }
    products = find_running_products(statements)
    for loop in statements:
        if not isinstance(loop, Scan) or not isinstance(loop.index.size, Size):
            continue
        if loop.equations[-1].target in products:
            continue
        depth = loop.index.size
        operands = (entry.tensor for e in loop.equations for entry in iterate_entries(e.body))
        param_axes = {tensor.shape[:1] for tensor in operands if tensor.role is Role.PARAM}
        if param_axes == {(depth,)} and not any(axis.has(depth) for axis in other_axes):
            return loop.index
    return None
