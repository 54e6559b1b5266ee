"""The labels of the displays written so far, for later steps to cite."""

from collections.abc import Iterable, Mapping

from symbackprop.document.notation import Notation
from symbackprop.document.page import Ref
from symbackprop.document.sections.step_queries import LoopBoundary, get_loop_boundary
from symbackprop.document.writer import PhraseArgument
from symbackprop.ir.derivation import Step
from symbackprop.ir.nodes import Entry
from symbackprop.ir.tensors import Tensor


class CitationIndex:
    """Maps values and gradients to labels. `equation_labels` is keyed by forward left sides."""

    def __init__(self, notation: Notation, equation_labels: Mapping[Entry, str]) -> None:
        self.equation_labels = equation_labels
        self.value_labels = {left.tensor: label for left, label in equation_labels.items()}
        self._notation = notation
        self._gradient_labels: dict[tuple[Tensor, LoopBoundary], str] = {}
        self._recorded_iterations: set[Entry] = set()

    def record_gradient(self, gradient: Entry, label: str) -> None:
        """Record that the display with `label` derives `gradient`."""
        self._gradient_labels[gradient.tensor, get_loop_boundary(gradient)] = label
        self._recorded_iterations.add(_get_iteration(gradient))

    def find_unique_reference(self, name: str) -> Ref | None:
        """Return a reference to the gradient called `name`, if one display derives all of it."""
        labels = [
            label for (tensor, _), label in self._gradient_labels.items() if tensor.name == name
        ]
        return Ref(labels[0]) if len(labels) == 1 else None

    def cite_gradients(
        self, gradients: Iterable[Entry], step: Step
    ) -> tuple[list[PhraseArgument], list[PhraseArgument]]:
        """Return the recorded arrays among the `gradients` that `step` reads, and references."""
        arrays: list[PhraseArgument] = []
        references: list[PhraseArgument] = []
        for gradient in gradients:
            keys = [(gradient.tensor, case) for case in self._select_cases(gradient, step)]
            if labels := [self._gradient_labels[k] for k in keys if k in self._gradient_labels]:
                arrays.append(self._notation.get_array(gradient))
                references += map(Ref, labels)
        return arrays, references

    def _select_cases(self, gradient: Entry, step: Step) -> list[LoopBoundary]:
        """Return the cases of a loop that can supply `gradient` to `step`. "" is the general."""
        boundary = get_loop_boundary(gradient)
        if (gradient.tensor, boundary) not in self._gradient_labels:
            return [""]
        if boundary:
            return [boundary if _get_iteration(gradient) in self._recorded_iterations else ""]
        if step.given is None or gradient.args[:1] != step.left.args[:1]:
            return ["end", ""]
        return [""]


def _get_iteration(entry: Entry) -> Entry:
    """Return `entry` with only its first subscript."""
    return Entry(entry.tensor, *entry.subscripts[:1])
