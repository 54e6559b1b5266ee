"""The base class of passes that rewrite equations and extract temporaries from them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from sympy import Expr

from symbackprop.ir.arithmetic import canonicalize_indices
from symbackprop.ir.equations import Equation, Scan, Statement, Statements, iterate_equations
from symbackprop.ir.names import NameSupply
from symbackprop.ir.nodes import Entry
from symbackprop.ir.predicates import is_leaf
from symbackprop.ir.tensors import Index, Shape, Tensor
from symbackprop.ir.traversal import get_free_indices, is_in_range, iterate_entries

MAX_INLINE_DEPTH = 6
"""How many equations a pattern may span."""
_MAX_COPY_CHAIN_LENGTH = 4


class EquationRewriter:
    """Rewrites each equation in order. A subclass implements `rewrite_equation`."""

    current_equation: Equation

    def __init__(self, names: NameSupply) -> None:
        self.names = names
        self.definitions: dict[Tensor, Equation] = {}
        """The equations emitted so far, by target."""
        self._block: list[Equation] = []
        self._loop_indices: tuple[Index, ...] = ()
        self._temporaries: dict[tuple[Expr, Shape], Tensor] = {}

    def rewrite_equation(self, equation: Equation) -> Equation:
        """Return the equation that replaces `equation`."""
        raise NotImplementedError

    def rewrite_statements(self, statements: Statements) -> Statements:
        """Return `statements` with each equation rewritten and preceded by its temporaries."""
        result: list[Statement] = []
        for statement in statements:
            self._block = []
            self._loop_indices = (statement.index,) if isinstance(statement, Scan) else ()
            for equation in iterate_equations([statement]):
                self.current_equation = equation
                self._emit_equation(self.rewrite_equation(equation))
            if isinstance(statement, Scan):
                result.append(replace(statement, equations=tuple(self._block)))
            else:
                result += self._block
        return tuple(result)

    def extract_temporary(self, expr: Expr, *preferred_names: str, note: str = "") -> Expr:
        """Return an entry of a temporary that equals `expr`, or `expr` itself if it is a leaf.

        Equal expressions share one temporary. `note` is attached to its equation.
        """
        if is_leaf(expr):
            return expr
        indices = self._choose_axes(expr)
        shape = tuple(index.size for index in indices)
        key = canonicalize_indices(expr, indices), shape
        if key not in self._temporaries:
            name, location = self.names.allocate(*preferred_names), self.current_equation.location
            self._temporaries[key] = Tensor(name, shape, introduced=True, location=location)
            left = Entry(self._temporaries[key], *indices)
            self._emit_equation(replace(self.current_equation, left=left, body=expr, note=note))
        return Entry(self._temporaries[key], *indices)

    def inline_entry(self, expr: Expr) -> Expr:
        """Return the definition of `expr` if it is an entry that has one, and else `expr`."""
        return inline_definition(expr, self.definitions)

    def _emit_equation(self, equation: Equation) -> None:
        """Append `equation` to the current block, and record it as a definition."""
        self._block.append(equation)
        if not equation.is_initial_state:
            self.definitions[equation.target] = equation

    def _choose_axes(self, expr: Expr) -> tuple[Index, ...]:
        """Return the axes of a temporary for `expr`: the loop index and its free indices.

        Their order is that of the current equation, or else of an entry that has them all.
        """
        free_indices = get_free_indices(expr)
        axes = dict.fromkeys(
            index
            for index in self.current_equation.indices
            if index in free_indices or index in self._loop_indices
        )
        if axes.keys() >= set(free_indices):
            return tuple(axes)
        index_counts = Counter({*axes, *free_indices})
        subscript_lists = (entry.subscripts for entry in iterate_entries(expr))
        order = next((s for s in subscript_lists if Counter(s) == index_counts), free_indices)
        return tuple(dict.fromkeys([*self._loop_indices, *order]))


def inline_definition(expr: Expr, definitions: Mapping[Tensor, Equation]) -> Expr:
    """Return the value of the entry `expr` by `definitions`, following copies of other entries.

    Any other expression is returned as it is, and so is an entry that may be out of range.
    """
    for _ in range(_MAX_COPY_CHAIN_LENGTH):
        if not (type(expr) is Entry and expr.tensor in definitions and is_in_range(expr)):
            break
        expr = definitions[expr.tensor].instantiate(expr)
    return expr
