"""Replaces one subexpression at a time."""

from collections.abc import Callable, Iterator
from functools import partial

from sympy import Expr

from symbackprop.ir.matrix_calls import MatrixCall
from symbackprop.ir.nodes import Brace, Entry, Node, Partial, Reduce
from symbackprop.ir.traversal import replace_args

Rebuild = Callable[[Expr], Expr]


def iterate_subexpressions(expr: Expr) -> Iterator[tuple[Expr, Rebuild]]:
    """Yield each subexpression, outermost first, and a function that substitutes it in `expr`."""
    pending: list[tuple[Expr, Rebuild]] = [(expr, lambda new: new)]
    for node, rebuild in pending:
        yield node, rebuild
        if isinstance(node, Node) and not isinstance(node, Entry | Partial | MatrixCall):
            args = node.args[:1] if isinstance(node, Reduce | Brace) else node.args
            pending += [
                (arg, partial(_replace_argument, node, k, rebuild)) for k, arg in enumerate(args)
            ]


def _replace_argument(node: Expr, position: int, rebuild: Rebuild, new: Expr) -> Expr:
    """Return `rebuild` applied to `node` with `new` as its argument at `position`."""
    return rebuild(replace_args(node, [*node.args[:position], new, *node.args[position + 1 :]]))


def replace_nodes(expr: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """Return `expr` with each node replaced by `change(node)` unless that is None, leaves first.

    A matrix call counts as a leaf, because its operands must stay entries.
    """
    if expr.args and type(expr) is not MatrixCall:
        expr = replace_args(expr, [replace_nodes(arg, change) for arg in expr.args])
    return expr if (new := change(expr)) is None else new
