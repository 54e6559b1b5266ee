"""Traversals of array code, its use-def and alias analysis, and dead-code elimination."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from sympy import Expr

from symbackprop.ir.array_nodes import ExpandDims, Reshape, TensorRef, Transpose
from symbackprop.ir.graph import find_reachable
from symbackprop.ir.tensors import Tensor
from symbackprop.ir.traversal import replace_args, walk
from symbackprop.lowering.array_ir import (
    Assign,
    Block,
    Broadcast,
    Flip,
    For,
    Instruction,
    Pad,
    Permute,
    Select,
    Update,
    Windows,
)

ArrayStatement = Assign | Update
"""An instruction that is not a loop."""

VIEWS = (Select, Permute, Flip, Windows, Broadcast, Transpose, ExpandDims, Reshape, Pad)
"""Nodes whose value may share memory with their operand."""


def iterate_array_statements(block: Iterable[Instruction]) -> Iterator[ArrayStatement]:
    """Yield each assignment and update of `block`, inside loops too."""
    for instruction in block:
        if isinstance(instruction, ArrayStatement):
            yield instruction
        else:
            yield from iterate_array_statements(instruction.body)


def get_first_statement(instruction: Instruction) -> ArrayStatement:
    """Return `instruction` itself, or for a loop the first assignment or update inside it."""
    while not isinstance(instruction, ArrayStatement):
        instruction = instruction.body[0]
    return instruction


def is_recurrence(instruction: Instruction) -> bool:
    """Return whether `instruction` loops over the steps of a recurrence, not over a window."""
    if not isinstance(instruction, For):
        return False
    source = get_first_statement(instruction).source
    return source is not None and instruction.index in source.indices[:1]


def list_nodes(*exprs: Expr) -> list[Expr]:
    """Return every node of `exprs`."""
    return [node for expr in exprs for node in walk(expr)]


def find_read_tensors(*exprs: Expr) -> list[Tensor]:
    """Return the tensor of each reference in `exprs`, with repetitions."""
    return [node.tag for expr in exprs for node in walk(expr) if type(node) is TensorRef]


def find_statement_inputs(statement: ArrayStatement) -> list[Tensor]:
    """Return the tensors that `statement` reads. An update reads its destination too."""
    if isinstance(statement, Update):
        return find_read_tensors(statement.value, statement.destination)
    return find_read_tensors(statement.value)


def get_base_tensor(expr: Expr) -> Tensor | None:
    """Return the tensor that `expr` may be a view of, or None if `expr` is a new value."""
    while isinstance(expr, VIEWS):
        expr = expr.args[0]
    return expr.tensor if isinstance(expr, TensorRef) else None


def find_view_bases(block: Block) -> dict[Tensor, Tensor]:
    """Return, for each tensor that `block` assigns a view to, the tensor that owns the memory."""
    view_bases: dict[Tensor, Tensor] = {}
    for statement in iterate_array_statements(block):
        if isinstance(statement, Assign) and (base := get_base_tensor(statement.value)):
            view_bases[statement.target] = view_bases.get(base, base)
    return view_bases


def replace_value(statement: ArrayStatement, value: Expr) -> ArrayStatement:
    """Return `statement` with the right side `value`; the same object if that has not changed."""
    return statement if value is statement.value else replace(statement, value=value)


def map_values(block: Block, compute_value: Callable[[ArrayStatement], Expr]) -> Block:
    """Return `block` with `compute_value(statement)` as the right side of each statement."""
    return tuple(
        replace_value(instruction, compute_value(instruction))
        if isinstance(instruction, ArrayStatement)
        else replace(instruction, body=map_values(instruction.body, compute_value))
        for instruction in block
    )


def map_operands(expr: Expr, function: Callable[[Expr], Expr]) -> Expr:
    """Return `expr` with `function` applied to each of its operands."""
    return replace_args(expr, map(function, expr.args))


def remove_dead_instructions(block: Block, results: Iterable[Expr]) -> Block:
    """Return `block` without the instructions that `results` do not depend on."""
    definitions: dict[str, list[ArrayStatement]] = {}
    for statement in iterate_array_statements(block):
        definitions.setdefault(statement.target.name, []).append(statement)

    def list_dependencies(name: str) -> list[str]:
        return [t.name for s in definitions.get(name, ()) for t in find_statement_inputs(s)]

    result_names = (tensor.name for tensor in find_read_tensors(*results))
    return _filter_by_target(block, find_reachable(result_names, list_dependencies))


def _filter_by_target(block: Block, live_names: set[str]) -> Block:
    """Return the statements of `block` whose targets are in `live_names`, in their loops."""
    kept: list[Instruction] = []
    for instruction in block:
        if isinstance(instruction, ArrayStatement):
            if instruction.target.name in live_names:
                kept.append(instruction)
        elif body := _filter_by_target(instruction.body, live_names):
            kept.append(replace(instruction, body=body))
    return tuple(kept)
