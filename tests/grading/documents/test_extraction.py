"""Extracting the displays of a document, with their line numbers."""

from textwrap import dedent

import pytest

from symbackprop.grading.documents.extraction.formats import (
    extract_latex_displays,
    extract_markdown_displays,
    extract_rst_displays,
)


def list_equation_rows(extract, text):
    """Return each displayed row of `text` that has `=`, and verify its line number."""
    text = dedent(text)
    rows = [
        (display.line + offset, row.strip())
        for display in extract(text)
        if not display.is_inline
        for offset, row in enumerate(display.text.split("\n"))
        if "=" in row
    ]
    for line, row in rows:
        assert row in text.split("\n")[line - 1]
    return [row for _, row in rows]


def test_rst_directives_at_any_depth(tmp_path):
    other = tmp_path / "other.rst"
    other.write_text(".. math:: included = 0\n")
    source = f"""
        Title
        =====

        .. math:: a = 1

        .. math::
           :label: eq:b
           :nowrap:

           b = 2

           c = 3

        .. admonition:: Exercise
           :collapsible: closed

           .. made-up:: argument

              * item

                .. math::

                   d = 4

        .. include:: {other}

        .. |inserted| include:: {other}

        .. code-block:: rst

           .. math:: code = 0

        A literal block::

           .. math:: literal = 0

        ..
           .. math:: comment = 0

        Inline :math:`inline = 0`.

        +------------------+
        | .. math:: e = 5  |
        +------------------+
        """
    assert list_equation_rows(extract_rst_displays, source) == [
        "a = 1",
        "b = 2",
        "c = 3",
        "d = 4",
        "e = 5",
    ]


def test_malformed_rst_is_reported():
    source = "+-----+\n| .. math:: a = 1 |\n+-----+\n"
    assert [(d.line, "malformed" in d.error) for d in extract_rst_displays(source)] == [(2, True)]


def test_latex_delimiters_comments_and_verbatim():
    source = r"""
        \newcommand{\be}{\begin{equation}} \def\ee{\end{equation}}
        It costs \$5, or 10\% of $inline = 0$$x$. % \[ comment = 0 \]
        \[ a = 1 \] A row \\[2pt] goes on.
        $$
        b = 2 % gone = 0
        $$
        \begin{verbatim}
        $$ verbatim = 0 $$
        \end{verbatim}
        \verb|\[ verb = 0 \]| \iffalse \[ hidden = 0 \] \fi
        \begin{align*}
        c = 3
        \end{align*}
        \be
        d = 4
        \ee
        \end{document}
        \[ after = 0 \]
        """
    assert list_equation_rows(extract_latex_displays, source) == [
        "a = 1",
        "b = 2",
        "c = 3",
        "d = 4",
    ]


@pytest.mark.parametrize("opening", ["$$", r"\[", r"\begin{align}"])
def test_unclosed_display_is_reported(opening):
    (display,) = extract_latex_displays(f"text\n{opening} a = 1")
    assert display.line == 2
    assert "never closed" in display.error


def test_markdown_dialects():
    source = """
        It costs $5.
        $$
        a = 1
        + x
        $$

        ```math
        b = 2
        ```

        ```python
        $$ code = 0 $$
        ```

            $$ indented = 0 $$

        `$$ span = 0 $$` and $`inline = 0`$ <!-- $$ comment = 0 $$ -->

        ````{admonition} Answer
        ```{math}
        :label: c
        c = 3
        ```
        ````

        :::{note}
        $$d = 4$$ (label)
        :::

        > $$
        > e = 5
        > $$

        1. item

           $$f = 6$$

        <details>

        ```math
        g = 7
        ```

        </details>

        <!--
        ```math
        hidden = 0
        ```
        -->

        !!! note

            $$h = 8$$

        ```{eval-rst}
        .. math:: i = 9
        ```
        """
    expected = [f"{name} = {number}" for number, name in enumerate("abcdefghi", 1)]
    assert list_equation_rows(extract_markdown_displays, source) == expected


def test_currency_sign_does_not_open_inline_math():
    assert list_equation_rows(
        extract_markdown_displays, "It costs $5.\n$$a = 1$$\n\n$$b = 2$$"
    ) == [
        "a = 1",
        "b = 2",
    ]
