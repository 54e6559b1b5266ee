"""Use-def analysis: the tensors that each expression of a program reads."""

from collections.abc import Iterable

from sympy import Expr

from symbackprop.ir.equations import Equation, Statements, iterate_equations
from symbackprop.ir.graph import find_reachable_by_edges
from symbackprop.ir.nodes import Entry
from symbackprop.ir.tensors import Index, Tensor


class UseDefAnalysis:
    """The names and the tensors that `equations` use."""

    def __init__(self, equations: Iterable[Equation]) -> None:
        self._operand_cache: dict[Expr, frozenset[Tensor]] = {}
        self.index_names: set[str] = set()
        self.tensor_names: set[str] = set()
        """The names of the tensors that are assigned."""
        self.used_tensors: set[Tensor] = set()
        """The tensors that any equation reads."""
        for equation in equations:
            self.used_tensors |= self.get_operands(equation.body)
            self.index_names.update(index.name for index in equation.indices)
            self.tensor_names.add(equation.target.name)

    def get_operands(self, expr: Expr) -> frozenset[Tensor]:
        """Return the tensors that `expr` reads."""
        tensors = self._operand_cache.get(expr)
        if tensors is None:
            tensors = frozenset([expr.tensor] if isinstance(expr, Entry) else ())
            tensors = self._operand_cache[expr] = tensors.union(*map(self.get_operands, expr.args))
            if isinstance(expr, Index):
                self.index_names.add(expr.name)
        return tensors

    def find_dependents(
        self, statements: Statements, sources: Iterable[Tensor], among: set[Tensor] | None = None
    ) -> set[Tensor]:
        """Return `sources` and all that `statements` compute from them, through `among` only."""
        edges = (
            (operand, equation.target)
            for equation in iterate_equations(statements)
            if among is None or equation.target in among
            for operand in self.get_operands(equation.body)
        )
        return find_reachable_by_edges(sources, edges)
