"""Printed formulas: their precedence, their break points, and line wrapping."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from enum import IntEnum

from sympy import Expr

DisplayChain = tuple[Expr, Sequence[tuple[str, Expr]]]
"""A left side, and each right side with its relation: `=`, `≈` or `←`."""


def make_chain(left: Expr, *rights: Expr) -> DisplayChain:
    """Return the chain `left = rights[0] = rights[1] = ...`."""
    return left, [("=", right) for right in rights]


class Binding(IntEnum):
    """The precedence of a printed formula. Below that of its context, it needs parentheses."""

    SUM = 0
    NEGATION = 1
    BIG_OPERATOR = 2
    """Ends in a Σ, whose scope would include any factor that followed."""
    ELEMENTWISE = 3
    PRODUCT = 4
    FRACTION = 5
    POWER = 6
    ATOM = 7


class PrintedFormula(str):
    """The code of a formula, which may contain markers, with its precedence."""

    binding: Binding

    def __new__(cls, code: str, binding: Binding = Binding.ATOM) -> PrintedFormula:
        formula = super().__new__(cls, code)
        formula.binding = binding
        return formula


# Markers in printed code. A line may break before a term or, at a higher cost, before a factor.
# Each level of nesting between GROUP_START and GROUP_END raises the cost further.
TERM_BREAK, FACTOR_BREAK, GROUP_START, GROUP_END = "\x01", "\x02", "\x03", "\x04"
_MARKER = re.compile("([\x01-\x04])")


def strip_markers(code: str) -> str:
    """Return `code` without markers, so that no line breaks inside it."""
    for marker in (TERM_BREAK, FACTOR_BREAK, GROUP_START, GROUP_END):
        code = code.replace(marker, "")  # Several times faster than a regular expression.
    return code


def wrap_formula(code: str, max_width: float, measure_width: Callable[[str], float]) -> list[str]:
    """Return `code` as lines of at most `max_width`, by `measure_width`, where markers allow.

    Each line ends at the cheapest break point that leaves it at least a third full.
    """
    if measure_width(line := strip_markers(code)) <= max_width:
        return [line]
    segments, break_costs, depth = [""], [0], 0
    for part in _MARKER.split(code):
        if part in (GROUP_START, GROUP_END):
            depth += 1 if part == GROUP_START else -1
        elif part in (TERM_BREAK, FACTOR_BREAK):
            segments.append("")
            break_costs.append(2 * depth + (part == FACTOR_BREAK))
        else:
            segments[-1] += part
    widths = [measure_width(segment) for segment in segments]
    lines, start = [], 0
    while start < len(segments):
        end, line_width, candidates = start + 1, widths[start], []
        while end < len(segments):
            if line_width >= max_width / 3:
                candidates.append(end)
            if line_width + widths[end] > max_width:
                end = min(reversed(candidates), key=break_costs.__getitem__, default=end)
                break
            line_width += widths[end]
            end += 1
        lines.append("".join(segments[start:end]).strip())
        start = end
    return lines


def find_group_end(latex: str, start: int) -> int:
    """Return the index in `latex` after the brace that closes the one at `start`."""
    depth = 0
    for token in re.compile(r"\\.|[{}]").finditer(latex, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    return len(latex)
