"""Small edits to one side of a claim that may resolve a shape mismatch."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from symbackprop.frontend.text import syntax
from symbackprop.frontend.text.syntax import SyntaxNode
from symbackprop.grading.error_kinds import ErrorKind

Factor = TypeVar("Factor")

_MAX_REPAIRS = 60
_MAX_VISITED_NODES = 10 * _MAX_REPAIRS
_MAX_FACTORS = 19
_OPERATOR_REPAIRS = {
    "*": (
        ("@", ErrorKind.ELEMENTWISE_FOR_MATMUL),
        ("⊗", ErrorKind.MISSING_OUTER_PRODUCT),
    ),
    "@": (
        ("⊗", ErrorKind.MISSING_OUTER_PRODUCT),
        ("*", ErrorKind.MATMUL_FOR_ELEMENTWISE),
    ),
    "⊗": (("@", ErrorKind.OUTER_FOR_MATMUL), ("*", ErrorKind.OUTER_FOR_ELEMENTWISE)),
}


def iterate_product_repairs(
    left: Factor, operator: str, right: Factor
) -> Iterator[tuple[ErrorKind, tuple[Factor, str, Factor]]]:
    """Yield each error kind with `left operator right` in another order or another operator."""
    if operator in "@⊗":
        yield ErrorKind.WRONG_FACTOR_ORDER, (right, operator, left)
    for replacement, kind in _OPERATOR_REPAIRS.get(operator, ()):
        yield kind, (left, replacement, right)


def iterate_repairs(side: SyntaxNode) -> Iterator[tuple[str, SyntaxNode]]:
    """Yield each error kind with `side` as it would be without that error, transposes first."""
    nodes = list(islice(syntax.walk(side), _MAX_VISITED_NODES))
    edits = [(kind, old, new) for old in nodes for kind, new in _iterate_transpose_edits(old)]
    edits.append((ErrorKind.MISSING_TRANSPOSE, side, syntax.TransposeExpr(side.location, side)))
    edits += [(kind, old, new) for old in nodes for kind, new in _iterate_product_edits(old)]
    for kind, old, new in edits[:_MAX_REPAIRS]:
        yield kind, syntax.replace_nodes(side, {old: new}.get)


def _iterate_transpose_edits(node: SyntaxNode) -> Iterator[tuple[str, SyntaxNode]]:
    """Yield each error kind with a replacement for `node` that adds or removes one transpose."""
    match node:
        case syntax.TransposeExpr(_, operand):
            yield ErrorKind.EXTRA_TRANSPOSE, operand
        case syntax.SubscriptExpr(_, _, (*leading, row, column)):
            yield ErrorKind.MISSING_TRANSPOSE, replace(node, subscripts=(*leading, column, row))
        case syntax.ProductExpr(_, factors) if len(factors) <= _MAX_FACTORS:
            for index, factor in enumerate(factors):
                if not isinstance(factor, syntax.TransposeExpr | syntax.NumberExpr):
                    transposed = syntax.TransposeExpr(factor.location, factor)
                    new_factors = (*factors[:index], transposed, *factors[index + 1 :])
                    yield ErrorKind.MISSING_TRANSPOSE, replace(node, factors=new_factors)


def _iterate_product_edits(node: SyntaxNode) -> Iterator[tuple[str, SyntaxNode]]:
    """Yield each error kind with the product `node` in another order, grouping or operator."""
    if isinstance(node, syntax.CallExpr) and node.name == "outer":
        yield ErrorKind.MISSING_TRANSPOSE, replace(node, arguments=node.arguments[::-1])
    if not isinstance(node, syntax.ProductExpr) or len(node.factors) > _MAX_FACTORS:
        return
    for index, operator in enumerate(node.operators):
        left, right = node.factors[index : index + 2]
        factors_before, factors_after = node.factors[:index], node.factors[index + 2 :]
        operators_before, operators_after = node.operators[:index], node.operators[index + 1 :]
        if operator == "@" and index:
            group = syntax.ProductExpr(node.location, (left, right), (operator,))
            factors = (*factors_before, group, *factors_after)
            operators = operators_before + operators_after
            yield ErrorKind.MISSING_BRACKETS, syntax.ProductExpr(node.location, factors, operators)
        for kind, (first, replacement, second) in iterate_product_repairs(left, operator, right):
            factors = (*factors_before, first, second, *factors_after)
            operators = (*operators_before, replacement, *operators_after)
            yield kind, replace(node, factors=factors, operators=operators)
