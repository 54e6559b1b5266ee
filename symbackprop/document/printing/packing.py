"""Joins the short rows of a LaTeX display, to save vertical space."""

from collections.abc import Sequence

from symbackprop.document.printing.widths import estimate_latex_width

_MARGIN = 6
"""In ems, for the equation number and for a wider left side in a neighboring display."""


def pack_rows(rows: Sequence[str], line_width: float, *, joins_equations: bool) -> tuple[str, ...]:
    """Return `rows` with each `= ...` moved to the row before, where that fits `line_width`.

    With `joins_equations`, complete equations without a condition share a row too.
    """
    sides = [row.partition("&")[::2] for row in rows]
    max_width = line_width - _MARGIN - max(estimate_latex_width(left) for left, _ in sides)
    packed: list[str] = []
    can_extend = False
    for (left, right), (next_left, next_right) in zip(sides, [*sides[1:], ("", "=")], strict=True):
        is_unbroken = right.startswith("=") and bool(next_left or next_right.startswith("="))
        has_condition = "\\quad" in right or "\\qquad" in right
        joined = ""
        if can_extend and is_unbroken and not left:
            joined = f"{packed[-1]} {right}"
        elif can_extend and is_unbroken and joins_equations and not has_condition:
            joined = f"{packed[-1]}, \\qquad {left}{right}"
        if (
            joined
            and "&" not in right
            and estimate_latex_width(joined.partition("&")[2]) <= max_width
        ):
            packed[-1] = joined
        else:
            packed.append(f"{left}&{right}")
        can_extend = is_unbroken and not has_condition
    return tuple(packed)
