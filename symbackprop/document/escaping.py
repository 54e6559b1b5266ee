"""Escapes plain text, which may be the user's, for each markup language."""

import re
import unicodedata

from symbackprop.ir.symbols import LATEX_COMMANDS

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "#$%&_{}"},
        **{letter: f"\\ensuremath{{{command}}}" for letter, command in LATEX_COMMANDS.items()},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': "''",
        "[": "{[}",
        "]": "{]}",
        "“": "``",
        "”": "''",
        "’": "'",
        "…": r"\ldots{}",
        "−": r"\ensuremath{-}",
        "∂": r"\ensuremath{\partial}",
        "⊙": r"\ensuremath{\odot}",
        "→": r"\ensuremath{\to}",
    }
)


def replace_unprintable(text: str) -> str:
    """Return `text` with a space in place of each unprintable character."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally, with paired quotes and no dash ligatures."""
    text = re.sub(r'(?<![^\s(])"(?=\w)', "“", text)
    return re.sub("-(?=-)", "-{}", unicodedata.normalize("NFC", text).translate(_LATEX_ESCAPES))


def escape_rst(text: str) -> str:
    """Return `text` with the inline markup of reStructuredText escaped."""
    return re.sub(r"[\\*`_|<\[@]|:(?=[:/\w])|(?<=:):", r"\\\g<0>", text)


def escape_markdown(text: str) -> str:
    """Return `text` with the inline markup of Markdown and MyST escaped."""
    return re.sub(r"[\\`*_\[\]<>|$&~{}#@]|:(?=[\w/:])", r"\\\g<0>", text)


def escape_pandoc(text: str) -> str:
    """Return `text` with Pandoc's inline markup escaped, including its dashes and ellipses."""
    text = re.sub(r"\^|-(?=-)|\.(?=\.)", r"\\\g<0>", escape_markdown(text))
    # Quarto expands an escaped shortcode, unless a zero-width character splits its delimiters.
    return text.replace(r"\{\<", r"\{&zwnj;\<").replace(r"\>\}", r"\>&zwnj;\}")


def escape_rst_line_start(line: str) -> str:
    """Return `line`, after an invisible escaped space if it could parse as a list or a rule."""
    return line if re.match(r"(?!\w+[.)](?: |$))\w|:math:`|:ref:`|`", line) else "\\ " + line


def escape_markdown_line_start(line: str) -> str:
    """Return `line` with a leading marker of a list, rule, comment or target escaped."""
    return re.sub(r"^(\d*)([-+=%.):(])", r"\1\\\2", line)


def escape_pandoc_line_start(line: str) -> str:
    """Return `line` with a leading marker escaped. Pandoc also numbers lists with letters."""
    return re.sub(r"^([A-Za-z]+)([.)])(?= |$)", r"\1\\\2", escape_markdown_line_start(line))
