"""Finds the steps that equal an earlier step up to renaming, and are cited instead of derived."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from sympy import Expr

from symbackprop.ir.derivation import Step
from symbackprop.ir.equations import LayerCall
from symbackprop.ir.nodes import Entry, Node
from symbackprop.ir.tensors import Index, Role, Size, Tensor
from symbackprop.ir.traversal import iterate_entries, walk


@dataclass(frozen=True)
class RepeatedStep:
    """A step's relation to `original`, the step that shows its derivation."""

    original: Step
    call: LayerCall | None
    """Set if `original` is in another call of the same layer."""
    is_live: bool = True
    """False if only omitted derivations read the result, which is then omitted too."""


def find_repeated_steps(
    steps: Sequence[Step], equation_labels: Mapping[Entry, str], excluded_ids: set[int]
) -> dict[int, RepeatedStep]:
    """Return the repeated `steps` by `id`, except those in `excluded_ids`.

    Each form of step is derived once per layer, once per forward display (by `equation_labels`),
    and otherwise twice.
    """
    derived: dict[Hashable, list[Step]] = {}
    repeats: dict[int, RepeatedStep] = {}
    for step in steps:
        call = _get_layer_call(step)
        if id(step) in excluded_ids or step.saves or not step.through:
            continue
        if not call and not step.variable.shape:
            continue
        earlier = derived.setdefault(_compute_canonical_form(step), [])
        label = equation_labels[step.through[0].left]
        same_layer = [s for s in earlier if call and _is_other_call(_get_layer_call(s), call)]
        same_display = [s for s in earlier if equation_labels[s.through[0].left] == label]
        if same_layer:
            repeats[id(step)] = RepeatedStep(same_layer[0], call)
        elif originals := same_display or earlier[1:]:
            repeats[id(step)] = RepeatedStep(originals[0], call=None)
        else:
            earlier.append(step)
    if repeats:
        _mark_dead_steps(steps, repeats)
    return repeats


def _mark_dead_steps(steps: Sequence[Step], repeats: dict[int, RepeatedStep]) -> None:
    """Clear `is_live` in the `repeats` for introduced variables that no live step reads."""

    def is_removable(step: Step) -> bool:
        return id(step) in repeats and step.variable.introduced and step.given is None

    live_tensors: set[Tensor] = set()
    # A removable step is read by later steps, or by steps of a loop, which are never removable.
    latest_first = steps[::-1]
    for step in sorted(latest_first, key=is_removable):
        if is_removable(step) and step.left.tensor not in live_tensors:
            repeats[id(step)] = replace(repeats[id(step)], is_live=False)
            continue
        for line in step.lines[-1:] if id(step) in repeats else step.lines:
            live_tensors.update(entry.tensor for entry in iterate_entries(line.expr))


def _get_layer_call(step: Step) -> LayerCall | None:
    """Return the outermost layer call that contains all the equations of `step`, if any."""
    calls = {equation.calls[:1] for equation in step.through}
    return step.through[0].calls[0] if len(calls) == 1 and calls != {()} else None


def _is_other_call(other: LayerCall | None, call: LayerCall) -> bool:
    """Return whether `other` is a different call of the same layer as `call`."""
    return other is not None and other.layer == call.layer and other != call


def _compute_canonical_form(step: Step) -> Hashable:
    """Return a key that is equal for steps that differ from `step` only in their names."""
    name_numbers: dict[object, int] = {}

    def encode_node(node: Expr) -> tuple[object, ...]:
        if isinstance(node, Entry | Index | Size):
            name = node.tensor if isinstance(node, Entry) else node.name
            return type(node), name_numbers.setdefault(name, len(name_numbers))
        payload = node.tag if isinstance(node, Node) else node.is_Atom and node
        return type(node), len(node.args), payload

    exprs = (step.left, *(line.expr for line in step.lines))
    return step.variable.role is Role.PARAM, *(encode_node(n) for e in exprs for n in walk(e))
