"""Refits the polynomials of the exported runtime: `python tests/fit_polynomials.py`.

Each is a weighted least-squares fit at Chebyshev nodes, in 80 digits, so it is reproducible.
"""

import re
import textwrap
from functools import cache
from pathlib import Path

import mpmath as mp

TEMPLATES = Path(__file__).parent.parent / "symbackprop" / "templates" / "codegen"
NODE_COUNT = 64


def sample_exp(position):
    """Return r, (exp(r) - 1 - r)/r^2 and its weight, for |r| <= log(2)/2."""
    r = (position - 0.5) * mp.log(2)
    return r, (mp.expm1(r) - r) / r**2, 1


def sample_log(position):
    """Return s^2, (2*atanh(s)/s - 2)/s^2 and its weight, for s <= 0.172."""
    s = mp.sqrt(position) * mp.mpf("0.172")
    return s**2, (2 * mp.atanh(s) / s - 2) / s**2, 1


def sample_erf(position):
    """Return x/(x + 3), -log(erfc(x))/x - x and its effect on log(erf(x)), for x <= 6.5."""
    u = position * 13 / 19
    x = 3 * u / (1 - u)
    return u, -mp.log(mp.erfc(x)) / x - x, x * mp.erfc(x) / mp.erf(x)


FITS = {"EXP": (sample_exp, 5, 10), "LOG": (sample_log, 3, 7), "ERF": (sample_erf, 6, 16)}
"""The sampling function, and the number of coefficients for float32 and for float64."""


@cache
def fit_polynomial(sample, coefficient_count):
    """Return the coefficients, constant first, that fit `sample` at positions between 0 and 1."""
    with mp.workdps(80):
        angles = (mp.pi * (k + 0.5) / NODE_COUNT for k in range(NODE_COUNT))
        samples = [sample((1 - mp.cos(angle)) / 2) for angle in angles]
        rows = [[weight * x**k for k in range(coefficient_count)] for x, _, weight in samples]
        values = [weight * value for _, value, weight in samples]
        return tuple(map(float, mp.lu_solve(mp.matrix(rows), mp.matrix(values))))


def format_table(match):
    """Return the definition of the table that `match` names, with its new coefficients."""
    sample, *counts = FITS[match[1]]
    lines = [f"_{match[1]}_FITS = ("]
    for count in counts:
        coefficients = ", ".join(map(repr, fit_polynomial(sample, count))) + ","
        rows = textwrap.wrap(coefficients, 92, break_on_hyphens=False)
        lines += ["    (", *(" " * 8 + row for row in rows), "    ),"]
    return "\n".join([*lines, ")"])


def refit_templates():
    """Return the new text of each template that has a table of coefficients."""
    table = re.compile(r"^_(\w+)_FITS = \(\n.*?^\)", re.MULTILINE | re.DOTALL)
    texts = {path: path.read_text(encoding="utf-8") for path in TEMPLATES.glob("*.py")}
    return {path: table.sub(format_table, text) for path, text in texts.items() if "_FITS" in text}


if __name__ == "__main__":
    for path, text in refit_templates().items():
        path.write_text(text, encoding="utf-8")
