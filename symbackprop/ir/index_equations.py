"""Solves a Kronecker delta for an index, which transposition and lowering then substitute."""

from sympy import Expr, expand

from symbackprop.ir.nodes import ZERO, Compare
from symbackprop.ir.tensors import Index
from symbackprop.ir.traversal import get_free_indices


def solve_for_index(equality: Compare, index: Index) -> Expr | None:
    """Return the value of `index` that satisfies `equality`, if its coefficient is 1 or -1."""
    difference = expand(equality.left - equality.right)
    coefficient = difference.coeff(index)
    if coefficient not in (1, -1):
        return None
    value = expand(index - coefficient * difference)
    return None if index in get_free_indices(value) else value


def make_bounds(subscript: Expr, size: Expr) -> list[Compare]:
    """Return the lower and the upper condition under which `subscript` is in `range(size)`."""
    return [Compare(">=", subscript, ZERO), Compare("<", subscript, size)]
