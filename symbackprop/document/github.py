"""Fits Markdown within GitHub's limit on the mathematics of one page."""

import logging
import re

from symbackprop.document.printing.formulas import find_group_end

MAX_MATH_COST = 1900
"""GitHub is reported to stop rendering at about 2,000 formulas and opening braces in all."""

_FORMULA = re.compile(r"(?<=\$`)[^`]+(?=`\$)|(?<=```math\n)[^`]+")
_BRACED_SCRIPT = re.compile(r"(?<!\\)([_^])\{(?:([A-Za-z0-9])\}|(\\(?:top|ell))\})")
_BRACED_ARGUMENT = re.compile(r"(\\(?:mathbf|mathrm|mathcal|hat|bar|tilde|dot))\{([A-Za-z0-9])\}")
_logger = logging.getLogger(__name__)


def measure_math_cost(markdown: str) -> int:
    """Return the number of formulas in `markdown`, plus that of the opening braces in them."""
    return sum(1 + formula.count("{") for formula in _FORMULA.findall(markdown))


def fit_math_limit(markdown: str) -> str:
    """Return `markdown`, without optional braces if it exceeds the limit. Log any excess."""
    if measure_math_cost(markdown) <= MAX_MATH_COST:
        return markdown
    markdown = _FORMULA.sub(lambda formula: remove_optional_braces(formula[0]), markdown)
    if (cost := measure_math_cost(markdown)) > MAX_MATH_COST:
        _logger.warning(
            "GitHub may not render all of this document. It has %d formulas and "
            "braces, and the limit is about 2,000. Shorten it with --detail or --only.",
            cost,
        )
    return markdown


def remove_optional_braces(latex: str) -> str:
    r"""Return `latex` without braces around one token, and with `{a \over b}` for `\frac{a}{b}`."""
    while (start := latex.rfind(r"\frac{")) >= 0:
        numerator_start = start + len(r"\frac")
        end = find_group_end(latex, numerator_start)
        latex = rf"{latex[:start]}{latex[numerator_start : end - 1]} \over {latex[end + 1 :]}"
    latex = _BRACED_SCRIPT.sub(lambda m: m[1] + (m[2] or f"{m[3]} "), latex)
    return _BRACED_ARGUMENT.sub(r"\1 \2", latex).rstrip(" ")
