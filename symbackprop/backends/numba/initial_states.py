"""Moves the initial state of each recurrence into a tensor of its own.

h[-1, i] = a[i]          h_start[i] = a[i]
h[t - 1, i]        ->    where(t - 1 == -1, h_start[i], h[t - 1, i])
"""

from dataclasses import replace

from sympy import Expr

from symbackprop.backends.numba.loop_ir import TEMPORARY_PREFIX, get_base_name
from symbackprop.ir.equations import Equation, Statements, iterate_equations, rewrite_equations
from symbackprop.ir.nodes import Compare, Entry, Where
from symbackprop.ir.tensors import Tensor
from symbackprop.ir.traversal import compute_span, is_never_negative, transform


def separate_initial_states(statements: Statements) -> Statements:
    """Return `statements` with no assignment to a negative step, and no read of one."""
    initial_states: dict[Tensor, dict[Expr, Tensor]] = {}
    for equation in iterate_equations(statements):
        if equation.is_initial_state:
            target, step = equation.target, equation.left.subscripts[0]
            suffix = "start" if step == -1 else f"start_{-step}"
            name = f"{TEMPORARY_PREFIX}{get_base_name(target)}_{suffix}"
            initial_states.setdefault(target, {})[step] = Tensor(name, target.shape[1:])

    def rewrite_entry(node: Expr) -> Expr:
        if not isinstance(node, Entry) or node.tensor not in initial_states:
            return node
        step, *subscripts = node.subscripts
        for initial_step, state in initial_states[node.tensor].items():
            initial_value = Entry(state, *subscripts)
            if step == initial_step:
                return initial_value
            if not (step.is_number or is_never_negative(compute_span(step)[0] - initial_step - 1)):
                node = Where(Compare("==", step, initial_step), initial_value, node)
        return node

    def rewrite_equation(equation: Equation) -> list[Equation]:
        left, body = rewrite_entry(equation.left), transform(equation.body, rewrite_entry)
        return [replace(equation, left=left, body=body)]

    return rewrite_equations(statements, rewrite_equation) if initial_states else statements
