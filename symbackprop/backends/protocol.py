"""What a back end generates for the exports of a program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from symbackprop.ir.exports import Export
from symbackprop.ir.tensors import Tensor


@dataclass(frozen=True)
class FunctionBody:
    """The code between the validation of the arguments and the `return`."""

    lines: Sequence[str]
    results: Mapping[Tensor, str]
    """A Python expression for each output of the export."""
    decorators: Sequence[str] = ()


@dataclass(frozen=True)
class ModuleSupport:
    """The imports and the definitions that the bodies need at module level."""

    imports: Sequence[str] = ()
    source: str = ""


class Backend(Protocol):
    """A code generator. It is constructed from a `Program` and the module's `IdentifierMap`."""

    def generate_body(self, export: Export) -> FunctionBody:
        """Return the code that computes the outputs of `export`."""

    def generate_support(self) -> ModuleSupport:
        """Return what the bodies generated so far need at module level."""
