"""Inlines a value that has more axes than its operands into the sums that read it.

P[n, i, j] = W[i, j]*x[n, j]
z[n, i] = sum(P[n, i, j] for j)    ->    z[n, i] = sum(W[i, j]*x[n, j] for j)

So a name for a subexpression does not force its array to be built. Dead-code elimination removes
the definitions that nothing else reads.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from sympy import Expr

from symbackprop.ir.arithmetic import count_nodes, is_constant
from symbackprop.ir.equations import Equation, Statements, rewrite_equations
from symbackprop.ir.nodes import (
    ZERO,
    Compare,
    Entry,
    Indicator,
    Minus,
    Over,
    Plus,
    Power,
    Reduce,
    Times,
    Where,
)
from symbackprop.ir.predicates import contains_reduction, is_leaf
from symbackprop.ir.tensors import Index, Tensor
from symbackprop.ir.traversal import (
    get_free_indices,
    is_in_range,
    iterate_entries,
    replace_args,
    walk,
)

_MAX_INLINED_NODES = 24
"""Repeated inlining could otherwise grow an expression exponentially."""


def inline_broadcasts(bodies: Sequence[Statements]) -> list[Statements]:
    """Return `bodies` with broadcasts inlined. Each body after the first continues the first."""
    primal_inliner = _BroadcastInliner({})
    results = [rewrite_equations(bodies[0], primal_inliner.rewrite_equation)]
    for body in bodies[1:]:
        inliner = _BroadcastInliner(dict(primal_inliner.definitions))
        results.append(rewrite_equations(body, inliner.rewrite_equation))
    return results


class _BroadcastInliner:
    """Rewrites equations in order. `definitions` has those of the broadcasts so far."""

    def __init__(self, definitions: dict[Tensor, Equation]) -> None:
        self.definitions = definitions
        self._rewritten_sums: set[Expr] = set()
        """The sums that read a broadcast. Their results may be broadcasts too."""

    def rewrite_equation(self, equation: Equation) -> list[Equation]:
        """Return `equation` with its sums rewritten, and record it if it defines a broadcast."""
        if self._reads_broadcast(equation.body):
            equation = replace(equation, body=self._rewrite_sums(equation.body))
        # An equation with a note has a stable form, whose order of operations matters.
        if len(equation.indices) > 1 and not (equation.is_initial_state or equation.note):
            body = self._expand_broadcasts(equation.body, is_factor=True)
            is_broadcast = self._count_operand_axes(body) < len(equation.indices)
            if is_broadcast and count_nodes(body) <= _MAX_INLINED_NODES:
                self.definitions[equation.target] = replace(equation, body=body)
        return [equation]

    def _reads_broadcast(self, expr: Expr) -> bool:
        """Return whether `expr` reads a tensor in `definitions`."""
        return any(entry.tensor in self.definitions for entry in iterate_entries(expr))

    def _rewrite_sums(self, expr: Expr) -> Expr:
        """Return `expr` with broadcasts inlined into each sum of a polynomial."""
        if is_leaf(expr):
            return expr
        expr = replace_args(expr, map(self._rewrite_sums, expr.args))
        is_sum = isinstance(expr, Reduce) and expr.op in ("sum", "mean")
        if is_sum and self._count_operand_axes(expr.body) < math.inf:
            body = self._expand_broadcasts(expr.body, is_factor=True)
            if body is not expr.body:
                expr = replace_args(expr, [body, *expr.indices])
                self._rewritten_sums.add(expr)
        return expr

    def _expand_broadcasts(self, expr: Expr, *, is_factor: bool) -> Expr:
        """Return the polynomial `expr` with definitions in place of broadcasts.

        A definition that has a sum is inlined only if `is_factor`, where the two sums merge.
        """
        if not self._reads_broadcast(expr):
            return expr
        match expr:
            case Entry(tensor) if tensor in self.definitions and _has_plain_subscripts(expr):
                definition = self.definitions[tensor]
                if is_factor or not contains_reduction(definition.body):
                    return definition.instantiate(expr)
            case Times() | Minus():
                return replace_args(
                    expr, [self._expand_broadcasts(a, is_factor=is_factor) for a in expr.args]
                )
            case Over(numerator, denominator):
                numerator = self._expand_broadcasts(numerator, is_factor=is_factor)
                return replace_args(expr, [numerator, denominator])
            case Plus() | Power():
                result = replace_args(
                    expr, [self._expand_broadcasts(a, is_factor=False) for a in expr.args]
                )
                if self._count_operand_axes(result) < len(get_free_indices(expr)):
                    return result
        return expr

    def _count_operand_axes(self, expr: Expr) -> float:
        """Return the most axes of an operand of the polynomial `expr`.

        A Kronecker delta of indices is no operand, since a sum eliminates it. The count is infinite
        for other masks and for a variable divisor, which keep infinities out of a product.
        """
        if isinstance(expr, Over) and not is_constant(expr.denominator):
            return math.inf
        if isinstance(expr, Indicator):
            return 0 if _is_diagonal(expr) else math.inf
        if _is_diagonal(expr):
            return self._count_operand_axes(expr.then)
        is_square = isinstance(expr, Power) and expr.exponent == 2
        if is_square or isinstance(expr, Plus | Minus | Times | Over):
            return max(map(self._count_operand_axes, expr.args))
        is_sum = isinstance(expr, Reduce) and expr.op == "sum"
        if expr in self._rewritten_sums or (is_sum and any(map(_is_diagonal, walk(expr)))):
            return self._count_operand_axes(expr.body)
        return len(get_free_indices(expr))


def _is_diagonal(expr: Expr) -> bool:
    """Return whether `expr` is a mask that is 0 unless two indices are equal."""
    match expr:
        case Indicator(Compare("==", Index(), Index())):
            return True
        case Where(Compare("==", Index(), Index()), _, otherwise):
            return otherwise is ZERO
    return False


def _has_plain_subscripts(entry: Entry) -> bool:
    """Return whether each subscript of `entry` is an index that stays within its axis."""
    return all(isinstance(s, Index) for s in entry.subscripts) and is_in_range(entry)
