"""Renders a derivation in any format, with the figure file that it needs."""

import re
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from symbackprop.document.figure import draw_model, make_data_uri
from symbackprop.document.figure.drawing import Drawing
from symbackprop.document.formats import render_page
from symbackprop.document.notation import Medium
from symbackprop.document.outline import build_outline
from symbackprop.document.page import Figure, Page, reflow_blocks
from symbackprop.document.sections.listing import append_listing
from symbackprop.document.subject import needs_figure
from symbackprop.ir.derivation import DerivationRecord
from symbackprop.options import require_choice
from symbackprop.support.document_options import FORMATS, Options
from symbackprop.support.errors import ModelError
from symbackprop.support.provenance import add_png_marker, add_text_marker

FileContents = dict[Path, str | bytes]
"""The content of each file to write."""

_FORMATS_BY_SUFFIX = {
    "": "text",
    ".txt": "text",
    ".rst": "rst",
    ".tex": "latex",
    ".md": "markdown",
    ".markdown": "markdown",
    ".myst": "myst",
    ".qmd": "quarto",
    ".html": "html",
    ".htm": "html",
    ".ipynb": "ipynb",
}
# Only the formats that can occupy a file name of `build` need a checksum marker.
_COMMENT_DELIMITERS = {
    "rst": ("..", ""),
    "docutils": ("..", ""),
    "latex": ("%", ""),
    "html": ("<!--", " -->"),
}
_STANDALONE_LINE_WIDTHS = {"full": 39.0, "brief": 39.0, "results": 46.0}
"""In ems, with the font and the margins of our LaTeX preamble for each detail."""
_NOTEBOOK_ZOOM = 1.25
"""The zoom of a PNG in a notebook, whose Markdown cannot scale an image."""


def infer_format(path: Path) -> str:
    """Return the format that the suffix of `path` implies, or raise `ModelError`."""
    if path.suffix.lower() not in _FORMATS_BY_SUFFIX:
        suffixes = ", ".join(filter(None, _FORMATS_BY_SUFFIX))
        raise ModelError(
            f"the name {path.name} implies no format",
            hint=f"Choose a format, or use one of {suffixes}.",
        )
    return _FORMATS_BY_SUFFIX[path.suffix.lower()]


class DocumentRenderer:
    """Renders `derivation` with `options`. All formats share one outline and one drawing.

    The document ends with `code`, the source of a module, if that is given.
    """

    def __init__(self, derivation: DerivationRecord, options: Options, code: str = "") -> None:
        self._code = code
        self._derivation = derivation
        self._options = options
        self._has_figure = options.diagram != "none" and options.part == "page" and not options.only
        self._shows_figure = self._has_figure and (
            options.figure is not None
            or needs_figure(derivation.model, options.diagram, options.detail)
        )
        self._outlines: dict[tuple[Medium, bool], Page] = {}

    def render_document(
        self, format: str, figure_file: str | None = None, *, is_strict: bool = True
    ) -> str:
        """Return the document in `format`, one of `FORMATS`.

        A format that cannot embed the figure shows `figure_file`, by default `options.figure`.
        `is_strict` is as for `render_html`.
        """
        require_choice("format", format, FORMATS)
        # These two modules have dependencies that the other formats need not load.
        if format == "html":
            from symbackprop.document.html import render_html

            uri = self._render_svg_uri() if self._shows_figure else None
            options = replace(self._options, figure=uri)
            text = render_html(self.build_page(format, uri), options, is_strict=is_strict)
        elif format == "ipynb":
            from symbackprop.document.notebook import render_notebook

            text = render_notebook(self._derivation, self.render_for_jupyter(), self._options)
        else:
            figure_file = "inline" if format == "latex" else figure_file or self._options.figure
            text = self.render_markup(format, figure_file)
        delimiters = _COMMENT_DELIMITERS.get(format)
        return add_text_marker(text, *delimiters) if delimiters else text

    def render_markup(self, format: str, figure_file: str | None = None) -> str:
        """Return the document in `format`, a key of `MARKUP_FORMATS`, with `figure_file` if any."""
        return render_page(self.build_page(format, figure_file), format, self._options)

    def render_for_jupyter(self) -> str:
        """Return the document as Markdown for a cell. Colab shows no attached images."""
        uri = (
            make_data_uri("image/png", self._render_notebook_png()) if self._shows_figure else None
        )
        return self.render_markup("jupyter", uri)

    def render_figure(self, format: str) -> str | bytes:
        """Return the figure in `format`: "svg", "tikz" or, as bytes, "png"."""
        require_choice("format of figure", format, ("svg", "png", "tikz"))
        if format == "png":
            return add_png_marker(self._drawing.render_png(self._options.templates))
        if format == "svg":
            return self._drawing.render_svg(self._options.templates)
        return self._drawing.render_tikz(self._options.templates)

    def render_files(self, formats: dict[Path, str]) -> FileContents:
        """Return by path each document in `formats`, and a PNG figure if the options enable one."""
        first_path = next(iter(formats))
        # Spaces, dots and punctuation in an image's name each break some format.
        name = re.sub(r"[^\w-]+", "-", f"{first_path.stem}-figure").lstrip("-") + ".png"
        # A user's LaTeX macro, which HTML lacks, must not prevent the other documents.
        render = partial(self.render_document, figure_file=name, is_strict=len(formats) == 1)
        files: FileContents = {path: render(format) for path, format in formats.items()}
        if self._has_figure:
            files[first_path.with_name(name)] = self.render_figure("png")
        return files

    @cached_property
    def _drawing(self) -> Drawing:
        return draw_model(self._derivation, self._options)

    def _render_svg_uri(self) -> str:
        """Return the figure as SVG in a `data:` URI."""
        svg = self._drawing.render_svg(self._options.templates)
        return make_data_uri("image/svg+xml", svg.encode())

    def _render_notebook_png(self) -> bytes:
        """Return the figure as a PNG of the size at which a notebook shows it."""
        return self._drawing.render_png(self._options.templates, _NOTEBOOK_ZOOM)

    def build_page(self, format: str, figure_file: str | None = None) -> Page:
        """Return the outline, with the line width of `format` and with `figure_file` if any."""
        medium: Medium = "terminal" if format == "text" else "latex"
        if format == "text" or not self._shows_figure:
            figure_file = None
        key = medium, bool(figure_file)
        if key not in self._outlines:
            options = replace(self._options, figure=figure_file)
            self._outlines[key] = build_outline(self._derivation, options, medium)
        page = self._outlines[key]
        if self._code:
            page = append_listing(page, self._code, has_prose=self._options.part == "page")
        blocks = tuple(
            self._adapt_figure(block, format, figure_file) if isinstance(block, Figure) else block
            for block in page.blocks
        )
        if format == "latex" and not self._options.fragment and not self._options.width:
            blocks = reflow_blocks(blocks, _STANDALONE_LINE_WIDTHS[self._options.detail])
        return replace(page, blocks=blocks)

    def _adapt_figure(self, figure: Figure, format: str, file: str | None) -> Figure:
        """Return `figure` with `file`, and with its TikZ code and width if `format` reads them."""
        if format in ("myst", "quarto"):
            return replace(figure, file=file, width=self._drawing.width)
        if format not in ("latex", "docutils"):
            return replace(figure, file=file)
        tikz = self._drawing.render_tikz(self._options.templates)
        return replace(figure, file=file, tikz=tikz, width=self._drawing.width)
