"""The forward pass as figures show it: one operation per value, with layer calls collapsed."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sympy import Expr

from symbackprop.document.figure.drawing import LatexFormatter
from symbackprop.ir.array_nodes import TensorRef
from symbackprop.ir.equations import Equation, Scan, Statements, iterate_equations
from symbackprop.ir.nodes import Call, Compare, ElementwiseFunction, Entry, StopGradient
from symbackprop.ir.primitives import get_primitive
from symbackprop.ir.symbols import format_upright
from symbackprop.ir.tensors import Index, Role, Tensor


@dataclass
class ForwardOperation:
    """An `equation`, and what it reads, directly or through the other equations of its layer."""

    equation: Equation
    loop_index: Index | None
    operands: dict[Tensor, bool] = field(default_factory=dict)
    """The tensors that it reads, except constants, and whether a gradient flows to each."""
    carried_operands: dict[Entry, bool] = field(default_factory=dict)
    """The same for the values that it reads from an earlier iteration of its loop."""
    indexed_by_loop: set[Tensor] = field(default_factory=set)
    """The operands whose first subscript is `loop_index`."""

    @property
    def target(self) -> Tensor:
        return self.equation.target

    @property
    def iteration(self) -> tuple[Expr, ...]:
        """The leading subscripts of the result: the loop index, or none outside a loop."""
        return () if self.loop_index is None else (self.loop_index,)

    @property
    def function(self) -> ElementwiseFunction | None:
        """The function that the operation applies, if any. A layer is one without a body."""
        if self.equation.calls:
            return ElementwiseFunction(self.equation.calls[0].layer)
        body = self.equation.body
        return body.function if isinstance(body, Call) else None


def format_function_name(function: ElementwiseFunction | None, format_latex: LatexFormatter) -> str:
    """Return the LaTeX of `function` from `format_latex`, a layer's name in words, or ""."""
    if function is None:
        return ""
    if function.body is None and get_primitive(function) is None:
        return r"\ ".join(format_upright(word).latex for word in function.name.split("_") if word)
    return format_latex(function)


def make_reference(tensor: Tensor, *subscripts: Expr) -> Expr:
    """Return a node for `tensor` with `subscripts` on its leading axes."""
    return (Entry if len(subscripts) == len(tensor.shape) else TensorRef)(tensor, *subscripts)


def list_operations(statements: Statements) -> list[ForwardOperation]:
    """Return an operation for each equation of `statements` that is not internal to a layer."""
    operations = []
    internal_operations: dict[Tensor, ForwardOperation] = {}
    for statement in statements:
        loop_index = statement.index if isinstance(statement, Scan) else None
        equations = list(iterate_equations([statement]))
        recurrent = {equation.target for equation in equations} if loop_index is not None else set()
        for equation in equations:
            operation = ForwardOperation(equation, loop_index)
            for entry, has_gradient in _iterate_reads(equation.body):
                if entry.tensor in recurrent and entry.subscripts[0] != loop_index:
                    carried = Entry(entry.tensor, entry.subscripts[0])
                    _merge_operands(operation.carried_operands, {carried: True}, has_gradient)
                elif inner := internal_operations.get(entry.tensor):
                    _merge_operands(operation.operands, inner.operands, has_gradient)
                    _merge_operands(
                        operation.carried_operands, inner.carried_operands, has_gradient
                    )
                    operation.indexed_by_loop |= inner.indexed_by_loop
                elif entry.tensor.role is not Role.CONST:
                    _merge_operands(operation.operands, {entry.tensor: True}, has_gradient)
                    if entry.subscripts[:1] == (loop_index,):
                        operation.indexed_by_loop.add(entry.tensor)
            if equation.calls and equation.target not in equation.calls[0].results:
                internal_operations[equation.target] = operation
            else:
                operations.append(operation)
    return operations


def _merge_operands(
    operands: dict[Expr, bool], added: dict[Expr, bool], has_gradient: bool
) -> None:
    """Add `added` to `operands`. A gradient flows to them only if `has_gradient` is set."""
    for operand, is_differentiable in added.items():
        operands[operand] = operands.get(operand, False) or (is_differentiable and has_gradient)


def _iterate_reads(expr: Expr) -> Iterator[tuple[Entry, bool]]:
    """Yield each entry in `expr`, and whether a gradient flows to it."""
    pending = [(expr, True)]
    while pending:
        node, has_gradient = pending.pop()
        if isinstance(node, Entry):
            yield node, has_gradient
        has_gradient = has_gradient and not isinstance(node, StopGradient | Compare | Entry)
        pending += [(arg, has_gradient) for arg in reversed(node.args)]
