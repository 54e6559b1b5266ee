"""Adds matrix forms to the steps of a Jacobian, a Hessian or the tangents."""

from collections.abc import Collection
from dataclasses import replace

from sympy import Expr

from symbackprop.derivation.derivative_forms import normalize_sum
from symbackprop.derivation.matrix_factoring import factor_outer_products
from symbackprop.derivation.matrix_forms import FormBuilder
from symbackprop.derivation.steps import remove_redundant_lines
from symbackprop.ir.arithmetic import rename_shadowing_indices
from symbackprop.ir.array_nodes import Diagonal, ExpandDims, MatMul, Ones, Outer, get_shape
from symbackprop.ir.derivation import DerivationRecord, DerivativeSection, Reason, Step, StepLine
from symbackprop.ir.nodes import Entry, Minus, Plus, make_times
from symbackprop.ir.tensors import DIRECTION, make_derivative
from symbackprop.ir.traversal import get_free_indices, transform, walk
from symbackprop.lowering.batch_layout import find_time_major_tensors


def add_section_forms(
    section: DerivativeSection, derivation: DerivationRecord, reserved_names: Collection[str]
) -> DerivativeSection:
    """Return `section` of `derivation` with matrix forms. New indices avoid `reserved_names`."""
    values = set(find_time_major_tensors(derivation.forward, derivation.backward))
    values |= {make_derivative(derivation.model.loss, value) for value in values}
    variables = {step.variable for step in section.steps}
    time_major = values | {make_derivative(value, v) for value in values for v in variables}
    builder = FormBuilder(time_major)

    def convert_step(step: Step) -> Step:
        converted = builder.convert_step(step)
        left = converted.matrix_left
        if left is None or step.variable == DIRECTION:
            return converted
        # A slice of a higher-order array is harder to read than its entries.
        is_slice = left != step.left and len(left.args) > (step.left.tensor in time_major)
        if is_slice or len(get_shape(left)) > 2:
            return step
        if _has_broadcast_vector(converted.lines[-1].matrix):
            # p[i]*((i == j) - p[j]) is diag(p) - outer(p, p) once it is multiplied out.
            other = builder.convert_step(_expand_result(step, reserved_names))
            if other.matrix_left == left and not _has_broadcast_vector(other.lines[-1].matrix):
                converted = other
        *lines, last = converted.lines
        matrix = transform(transform(last.matrix, _expand_broadcast_terms), factor_outer_products)
        return replace(converted, lines=(*lines, replace(last, matrix=matrix)))

    return replace(section, steps=tuple(map(convert_step, section.steps)))


def _expand_result(step: Step, reserved_names: Collection[str]) -> Step:
    """Return `step` with its result multiplied out. New indices avoid `reserved_names`."""
    expanded = normalize_sum(step.result, keep_sums=True, factored=False)
    expanded = rename_shadowing_indices(expanded, get_free_indices(step.left), reserved_names)
    if len(step.lines) == 2 and isinstance(step.lines[0].expr, Entry):
        # The step copies an earlier result, which was multiplied out in the same way.
        return replace(step, lines=(step.lines[0], replace(step.lines[1], expr=expanded)))
    lines = step.lines[:-1] if step.lines[-1].reason is Reason.SIMPLIFY else step.lines
    lines = remove_redundant_lines([*lines, StepLine(expanded, Reason.SIMPLIFY)])
    return replace(step, lines=lines)


def _has_broadcast_vector(matrix: Expr) -> bool:
    """Return whether `matrix` repeats a vector as the rows or the columns of a term."""
    return any(
        isinstance(node, ExpandDims)
        or (isinstance(node, Plus) and {1, 2} <= {len(get_shape(term)) for term in node.args})
        for node in walk(matrix)
    )


def _expand_broadcast_terms(node: Expr) -> Expr:
    """Return `node`, or `I - outer(1, 1)/n` for a sum like `I - 1/n`, which is ambiguous."""
    if not isinstance(node, Plus) or len(shape := get_shape(node)) != 2:
        return node
    rows, columns = map(Ones, shape)
    has_matrix_algebra = node.has(Diagonal, Outer, MatMul)

    def expand_term(term: Expr) -> Expr:
        if isinstance(term, Minus):
            return Minus(expand_term(term.operand))
        if len(get_shape(term)) == 1:
            return Outer(rows, term)
        is_ambiguous = has_matrix_algebra and not get_shape(term)
        return make_times([term, Outer(rows, columns)]) if is_ambiguous else term

    return Plus(*map(expand_term, node.args))
