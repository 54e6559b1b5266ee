"""Comparisons, as the oracle and the real-size test both evaluate them."""

import operator
from collections.abc import Callable
from typing import Any

from sympy import Expr

from symbackprop.ir import nodes
from symbackprop.ir.nodes import Entry
from symbackprop.ir.tensors import Index
from symbackprop.ir.traversal import get_free_indices, is_integer_valued

RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def match_scatter(expr: nodes.Reduce) -> tuple[Expr, Expr] | None:
    """Return n and `2*i + a` if `expr` is a sum over i and a with a factor `n == 2*i + a`."""
    if expr.op != "sum" or type(expr.body) is not nodes.Times:
        return None
    for factor in expr.body.args:
        if isinstance(factor, nodes.Indicator) and factor.condition.op == "==":
            outer, destination = factor.condition.args
            is_static = is_integer_valued(destination) and not destination.has(Entry)
            if isinstance(outer, Index) and outer not in expr.indices and is_static:
                is_bound = set(get_free_indices(destination)) <= set(expr.indices)
                return (outer, destination) if is_bound else None
    return None
