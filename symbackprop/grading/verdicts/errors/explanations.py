"""The description of a diagnosed error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from sympy import Expr

from symbackprop.grading.error_kinds import ErrorKind
from symbackprop.ir.equations import Equation
from symbackprop.ir.printer import format_ir

Quotable: TypeAlias = Expr | Equation | str

_MAX_QUOTE_LENGTH = 70


@dataclass(frozen=True)
class Explanation:
    """A kind of error, and a clause that says how the answer has it."""

    kind: ErrorKind
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


def format_quote(item: Quotable, max_length: int = _MAX_QUOTE_LENGTH) -> str:
    """Return the text of `item`, truncated to `max_length` characters."""
    text = item if isinstance(item, str) else format_ir(item)
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def explain_substitution(kind: ErrorKind, actual: Quotable, expected: Quotable) -> Explanation:
    """Return the explanation, of this `kind`, that the answer has `actual` for `expected`."""
    subject = "the derivative" if kind is ErrorKind.WRONG_DERIVATIVE_ARGUMENT else "it"
    text = f"{subject} has {format_quote(actual)} where {format_quote(expected)} is expected"
    return Explanation(kind, text)
