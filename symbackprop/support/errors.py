"""Source locations, and the one exception that bad input raises."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceLocation:
    """A span of one line. Lines and columns count from 1; `text` is the whole line."""

    file: str
    line: int
    column: int = 1
    width: int = 1
    text: str = ""
    cell: int | None = None
    """In a notebook, the cell within which `line` counts. All cells count, from 1."""
    is_included: bool = False
    """Whether `file` is not the one that the user named, but one that it includes."""

    def __str__(self) -> str:
        cell = f":cell {self.cell}" if self.cell else ""
        return f"{self.file}{cell}:{self.line}:{self.column}"

    @property
    def container(self) -> str:
        """The cell or the included file within which `line` counts, or "" for the main file."""
        return f"cell {self.cell}" if self.cell else self.file if self.is_included else ""

    def format_line(self) -> str:
        """Return the line as prose names it: "line 3", or "line 3 of cell 2"."""
        return f"line {self.line}" + (self.container and f" of {self.container}")

    def format_excerpt(self, max_width: int = 100) -> list[str]:
        """Return the line, cut to `max_width` characters around the span, and a row of carets."""
        start = max(0, self.column - 1 - max_width // 2) if len(self.text) > max_width else 0
        visible = self.text[start : start + max_width].replace("\t", " ").rstrip()
        offset = self.column - 1 - start
        return [visible, " " * offset + "^" * max(1, min(self.width, len(visible) - offset))]


class ModelError(Exception):
    """Bad input, with a `message`, a `location` if it is in a file, and a `hint` on the fix."""

    def __init__(
        self, message: str, location: SourceLocation | None = None, hint: str = ""
    ) -> None:
        super().__init__(message, location, hint)
        self.message = message
        self.location = location
        self.hint = hint

    def __str__(self) -> str:
        head = f"{self.location}: {self.message}" if self.location else self.message
        details = self.location.format_excerpt() if self.location and self.location.text else []
        return "\n    ".join([head, *details, *self.hint.splitlines()])
