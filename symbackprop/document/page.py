"""The outline of a document, which every format renders. Templates dispatch on `kind`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal

from symbackprop.ir.symbols import Math as Math


@dataclass(frozen=True)
class Ref:
    """A reference to a display. It prints as its number from `Page.numbers`, such as "(3)"."""

    kind: ClassVar[str] = "ref"
    label: str


@dataclass(frozen=True)
class Link:
    """A hyperlink, with the text `words`, to a section or to the figure."""

    kind: ClassVar[str] = "link"
    words: str
    label: str


Span = str | Math | Ref | Link
"""A `str` is plain text, perhaps the user's, and every format must escape it."""
Spans = tuple[Span, ...]


@dataclass(frozen=True)
class Paragraph:
    """Running text with inline formulas and references."""

    kind: ClassVar[str] = "paragraph"
    spans: Spans


@dataclass(frozen=True)
class Equations:
    """A display. It is numbered if it has a label."""

    kind: ClassVar[str] = "equations"
    rows: tuple[str, ...]
    """LaTeX for an `aligned` environment, with one `&` in each row and no `\\\\`."""
    lines: tuple[str, ...]
    """The same for a terminal."""
    label: str | None = None
    reflow: Callable[[float], tuple[str, ...]] | None = field(default=None, compare=False)
    """Returns the rows for a greater line width, in ems. None if they would be the same."""

    @property
    def latex(self) -> str:
        """The rows as one self-contained formula."""
        if len(self.rows) == 1:
            return self.rows[0].replace("&", "", 1)
        return "\\begin{aligned}\n" + " \\\\\n".join(self.rows) + "\n\\end{aligned}"


@dataclass(frozen=True)
class Note:
    """A remark that is set apart from the text."""

    kind: ClassVar[str] = "note"
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Exercise:
    """A question, whose answer is collapsed in the formats that support it."""

    kind: ClassVar[str] = "exercise"
    label: str
    question: tuple[Block, ...]
    answer: tuple[Block, ...]


@dataclass(frozen=True)
class Figure:
    """The figure, as an image `file` or as `tikz` code."""

    kind: ClassVar[str] = "figure"
    label: str
    caption: Spans
    alt: str
    file: str | None
    tikz: str | None = None
    width: int | None = None
    """In pixels, for the formats that cannot scale an image by a factor."""


@dataclass(frozen=True)
class Table:
    """A table whose header row is `head`."""

    kind: ClassVar[str] = "table"
    head: tuple[Spans, ...]
    rows: tuple[tuple[Spans, ...], ...]


@dataclass(frozen=True)
class Heading:
    """Starts a section. Level 1 is just below the page's title."""

    kind: ClassVar[str] = "heading"
    spans: Spans
    label: str
    level: Literal[1, 2] = 1
    terms: tuple[str, ...] = ()
    """Entries for a book's index. Never users' text."""


@dataclass(frozen=True)
class Code:
    """A listing of Python."""

    kind: ClassVar[str] = "code"
    source: str


Block = Code | Paragraph | Equations | Note | Exercise | Figure | Table | Heading


def iterate_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield `blocks` in reading order, including those nested in notes and exercises."""
    for block in blocks:
        yield block
        if isinstance(block, Note):
            yield from iterate_blocks(block.blocks)
        elif isinstance(block, Exercise):
            yield from iterate_blocks(block.question + block.answer)


def reflow_blocks(blocks: Iterable[Block], line_width: float) -> tuple[Block, ...]:
    """Return `blocks` with each display wrapped to `line_width`, which exceeds the default."""

    def reflow_block(block: Block) -> Block:
        if isinstance(block, Equations) and block.reflow:
            return replace(block, rows=block.reflow(line_width))
        if isinstance(block, Note):
            return Note(reflow_blocks(block.blocks, line_width))
        if isinstance(block, Exercise):
            parts = (reflow_blocks(part, line_width) for part in (block.question, block.answer))
            return Exercise(block.label, *parts)
        return block

    return tuple(map(reflow_block, blocks))


@dataclass(frozen=True)
class Page:
    """A document. `terms` are entries for a book's index."""

    title: str
    """Plain text, perhaps the user's."""
    label: str
    blocks: tuple[Block, ...]
    terms: tuple[str, ...] = ()

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The number of each labelled display, for formats that do not number equations."""
        labels = (
            b.label for b in iterate_blocks(self.blocks) if isinstance(b, Equations) and b.label
        )
        return {label: number for number, label in enumerate(labels, 1)}
