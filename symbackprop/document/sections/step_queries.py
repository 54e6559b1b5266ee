"""Queries on the steps of a derivation: their variables, results and dependencies."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from sympy import Expr

from symbackprop.document.printing.formulas import DisplayChain, make_chain
from symbackprop.document.printing.index_form import Conditioned
from symbackprop.ir.derivation import DerivationRecord, Reason, Step, StepLine
from symbackprop.ir.equations import Equation
from symbackprop.ir.graph import find_reachable
from symbackprop.ir.nodes import Brace, Entry, Group, Indicator, Reduce, Times
from symbackprop.ir.tensors import Index, Tensor
from symbackprop.ir.traversal import (
    get_free_indices,
    is_integer_valued,
    iterate_entries,
    transform,
    walk,
)

LoopBoundary = Literal["start", "end", ""]


def get_loop_boundary(entry: Entry) -> LoopBoundary:
    """Return "start" if `entry` is an initial state, "end" at another fixed iteration, or ""."""
    if not entry.subscripts or get_free_indices(entry.subscripts[0]):
        return ""
    return "start" if entry.subscripts[0].is_negative else "end"


def make_step_chain(step: Step, left: Expr, rights: Sequence[Expr]) -> DisplayChain:
    """Return the chain `left = rights[0] = ...`, followed by the condition of `step`, if any."""
    if step.given is None:
        return make_chain(left, *rights)
    return make_chain(left, *rights[:-1], Conditioned(rights[-1], step.given))


def make_result_chain(step: Step, *, matrix_form: bool) -> DisplayChain:
    """Return the result of `step`, in matrix form if `matrix_form` is set and it has one."""
    matrix = step.lines[-1].matrix
    if matrix_form and matrix is not None and step.matrix_left is not None:
        return make_step_chain(step, step.matrix_left, [matrix])
    return make_step_chain(step, step.left, [step.result])


def list_simplified_results(derivation: DerivationRecord) -> dict[Entry, Expr]:
    """Return the gradients of `derivation` without a scalar step's parentheses and factors of 1."""
    return {s.left: s.body for s in derivation.backward if isinstance(s, Equation)}


def make_summary_chain(
    step: Step, simplified: Mapping[Entry, Expr], *, matrix_form: bool
) -> DisplayChain:
    """Return the result of `step` as `make_result_chain` does, or else its `simplified` form."""
    matrix_form = matrix_form and step.matrix_left is not None
    is_closed = any(line.reason is Reason.SUBSTITUTE for line in step.lines)
    if step.left in simplified and not matrix_form and not is_closed:
        return make_chain(step.left, simplified[step.left])
    return make_result_chain(step, matrix_form=matrix_form)


def is_scatter(expr: Expr) -> bool:
    """Return whether `expr` is a reduction whose terms are selected by a Kronecker delta."""
    if not (isinstance(expr, Reduce) and isinstance(expr.body, Times)):
        return False
    conditions = (factor.condition for factor in expr.body.args if isinstance(factor, Indicator))
    return any(c.op == "==" and all(map(is_integer_valued, c.args)) for c in conditions)


def get_variable(gradient: Entry) -> Tensor:
    """Return the tensor with respect to which `gradient` is taken."""
    assert gradient.tensor.derivative_of is not None
    return gradient.tensor.derivative_of[1]


def list_variables(step: Step) -> list[Tensor]:
    """Return the tensors whose gradients `step` derives, including those named by its braces."""
    return [*map(get_variable, step.saves), step.variable]


def is_gradient(entry: Entry, loss: Tensor) -> bool:
    """Return whether `entry` belongs to a derivative of `loss`."""
    return entry.tensor.derivative_of is not None and entry.tensor.derivative_of[0] == loss


def find_gradients(exprs: Iterable[Expr], loss: Tensor) -> list[Entry]:
    """Return the distinct entries in `exprs` that are gradients of `loss`."""
    entries = (entry for expr in exprs for entry in iterate_entries(expr))
    return list(dict.fromkeys(entry for entry in entries if is_gradient(entry, loss)))


def select_steps(
    derivation: DerivationRecord, names: Iterable[str], *, results_only: bool = False
) -> tuple[Step, ...]:
    """Return the steps of `derivation` on which the gradients of the variables `names` depend.

    If only the gradient under a brace is required, it replaces the step that contains it. With
    `results_only`, only last lines count as dependencies, and each such gradient is its own step.
    """
    steps = list(extract_braces(derivation.steps, replace_braces=results_only))
    dependencies: dict[str, list[str]] = {}
    for step in steps:
        lines = step.lines[-1:] if results_only else step.lines
        gradients = find_gradients((line.expr for line in lines), derivation.model.loss)
        dependencies.setdefault(step.variable.name, []).extend(
            get_variable(entry).name for entry in gradients if entry not in step.saves
        )
    required_names = find_reachable(names, lambda name: dependencies.get(name, ()))
    required_steps = [step for step in steps if step.variable.name in required_names]
    braced = {entry for step in required_steps for entry in step.saves}
    return tuple(step for step in required_steps if step.left not in braced)


def extract_braces(steps: Iterable[Step], *, replace_braces: bool) -> Iterator[Step]:
    """Yield each of `steps`, preceded by a one-line step for each gradient that it braces.

    With `replace_braces`, such a step keeps only its result, with labels in place of the braces.
    """

    def replace_brace(node: Expr) -> Expr:
        return node.label if isinstance(node, Brace) else node

    for step in steps:
        nodes = (node for line in step.lines if step.saves for node in walk(line.expr))
        braces = {node.label: node.operand for node in nodes if isinstance(node, Brace)}
        for left, value in braces.items():
            value = value.operand if isinstance(value, Group) else value
            yield Step(left, (StepLine(value, Reason.VALUES),), step.through, given=step.given)
        if replace_braces and braces:
            result = StepLine(transform(step.result, replace_brace), Reason.VALUES)
            step = replace(step, lines=(result,), saves=())
        yield step


def order_index_names(equation: Equation, reserved_names: Collection[str]) -> tuple[Entry, Expr]:
    """Return both sides of `equation`, with `P[i, j]` for `P[j, i]` unless in `reserved_names`."""
    names = {s.name if isinstance(s, Index) else "" for s in equation.left.subscripts}
    if not names <= set("ijk") - set(reserved_names):
        return equation.left, equation.body
    available = (name for name in "ijk" if name not in reserved_names)
    indices = (
        Index(name, old.size) for name, old in zip(available, equation.indices, strict=False)
    )
    left = Entry(equation.target, *indices)
    return left, equation.instantiate(left, reserved_names)
