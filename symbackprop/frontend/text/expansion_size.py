"""Bounds the size of a file after inlining its layers and functions, before they are inlined.

Thirty layers that each call the previous one twice are a short file, and a billion equations.
"""

from collections.abc import Sequence
from typing import NamedTuple

from symbackprop.frontend.limits import (
    MAX_EQUATIONS,
    MAX_INLINED_OPERATIONS,
    MAX_NESTING,
    MAX_OPERATIONS,
    make_depth_limit_error,
    make_equation_limit_error,
    make_operation_limit_error,
)
from symbackprop.frontend.text import library, syntax
from symbackprop.frontend.text.syntax import FunctionDefinition, LayerDefinition, SyntaxNode
from symbackprop.support.errors import ModelError


class _InlinedSize(NamedTuple):
    equation_count: int = 0
    operation_count: int = 0
    """Inside the definitions that are called."""
    call_depth: int = 0


class InliningBudget:
    """The running totals of equations and operations that a file has after inlining."""

    def __init__(self) -> None:
        self._definitions: dict[str, SyntaxNode] = {}
        self._definition_sizes: dict[SyntaxNode, _InlinedSize] = {}
        self._equation_count = self._operation_count = 0

    def count_statements(self, statements: Sequence[SyntaxNode]) -> None:
        """Add `statements` to the totals, and raise at the first that exceeds a limit."""
        for statement in statements:
            if isinstance(statement, FunctionDefinition | LayerDefinition):
                self._definitions[statement.name] = statement
        for statement in statements:
            size = self._measure_node(statement, caller_depth=0)
            if not isinstance(statement, LayerDefinition):
                self._equation_count += size.equation_count
                self._operation_count += size.operation_count
            if self._equation_count > MAX_EQUATIONS:
                raise make_equation_limit_error(statement.location)
            if self._operation_count > MAX_INLINED_OPERATIONS:
                limit = f"{MAX_INLINED_OPERATIONS:,} operations"
                message = f"after inlining, the model has more than {limit}"
                raise ModelError(message, statement.location, "Use a for block for what repeats.")

    def _measure_node(self, node: SyntaxNode, caller_depth: int) -> _InlinedSize:
        """Return the inlined size of `node`, which is reached through `caller_depth` calls."""
        if node in self._definition_sizes:
            return self._definition_sizes[node]
        is_definition = isinstance(node, FunctionDefinition | LayerDefinition)
        if is_definition:
            self._definition_sizes[node] = _InlinedSize()  # Elaboration rejects recursion.
        equation_count = operation_count = call_depth = 0
        right_sides: set[SyntaxNode] = set()  # A layer called here adds that equation itself.
        if isinstance(node, LayerDefinition):
            right_sides = {r for r in node.results if not isinstance(r, syntax.NameExpr)}
            equation_count = len(right_sides)
        for child in syntax.walk(node):
            operation_count += is_definition
            if isinstance(child, syntax.AssignmentStatement):
                equation_count += 1
                right_sides.add(child.sides[-1][0])
            elif isinstance(child, syntax.CallExpr) and (callee := self._find_callee(child.name)):
                if caller_depth >= MAX_NESTING:
                    raise make_depth_limit_error(child.location)
                size = self._measure_node(callee, caller_depth + 1)
                equation_count += max(0, size.equation_count - (child in right_sides))
                operation_count += size.operation_count
                call_depth = max(call_depth, size.call_depth + 1)
        if call_depth > MAX_NESTING:
            raise make_depth_limit_error(node.location)
        if isinstance(node, FunctionDefinition) and operation_count > MAX_OPERATIONS:
            raise make_operation_limit_error(node.location)
        size = _InlinedSize(equation_count, operation_count, call_depth)
        if is_definition:
            self._definition_sizes[node] = size
        return size

    def _find_callee(self, name: str) -> SyntaxNode | None:
        """Return the file's or else the library's definition of `name`, or None."""
        return self._definitions.get(name) or library.find_source(name)
