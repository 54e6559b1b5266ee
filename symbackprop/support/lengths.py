"""Parses the TeX length of the option `width`."""

import re

from symbackprop.support.errors import ModelError

POINTS_PER_EM = 10
"""The font size that a width is fitted for, which is LaTeX's default."""

_POINTS_PER_UNIT = {
    "pt": 1,
    "bp": 72.27 / 72,
    "pc": 12,
    "in": 72.27,
    "cm": 72.27 / 2.54,
    "mm": 72.27 / 25.4,
    "em": POINTS_PER_EM,
}
_MIN_POINTS, _MAX_POINTS = 180, 2000


def parse_width(width: object) -> float:
    """Return `width`, a length such as `"229pt"`, in points, or raise `ModelError`."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", str(width))
    if not match or match[2] not in _POINTS_PER_UNIT:
        raise ModelError(
            f"width is a number and a unit, such as 229pt, not {width!r}",
            hint=f"The units are {', '.join(_POINTS_PER_UNIT)}. "
            r"In LaTeX, \the\linewidth prints the value.",
        )
    points = float(match[1]) * _POINTS_PER_UNIT[match[2]]
    if not _MIN_POINTS <= points <= _MAX_POINTS:
        raise ModelError(f"width is between {_MIN_POINTS}pt and {_MAX_POINTS}pt, not {width}")
    return points
