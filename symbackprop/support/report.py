"""The verdict of a check: on the product's own lines and code, or on a user's answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from symbackprop.support.errors import SourceLocation

_MAX_ROWS = 40
"""Past this many results, the text lists only those that are not right."""


class Status(StrEnum):
    """The verdict on one claim or gradient."""

    RIGHT = "right"
    WRONG = "wrong"
    INHERITED = "inherited"
    """A sound step from a wrong one."""
    UNREAD = "unread"
    SKIPPED = "skipped"
    """It makes no claim about the model, and does not fail the check."""


@dataclass(frozen=True)
class Result:
    """The verdict on one claim or gradient, with its explanation."""

    name: str | None
    """The variable of differentiation or, for a forward equation, its left side."""
    status: Status
    hint: str = ""
    location: SourceLocation | None = None
    subject: str = ""
    """What was verified, such as `dJ/dW`."""
    details: tuple[str, ...] = ()
    """For a wrong line: the line, the correct line, and a point at which they differ."""
    slip: str | None = None
    """The kind of error, if a simple repair makes the line right."""

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    def format_position(self) -> str:
        """Return the line number, after its cell or included file if it has one, or else ""."""
        container = self.location.container if self.location else ""
        return f"{container}:{self.line}" if container else str(self.line or "")

    def describe_container(self) -> dict[str, object]:
        """Return the JSON keys for the cell or the included file of this result, if it has one."""
        if self.location is None or not self.location.container:
            return {}
        return {"cell": self.location.cell} if self.location.cell else {"file": self.location.file}


@dataclass(frozen=True)
class Tally:
    """How one kind of thing compared with the oracle."""

    subject: str
    compared: int
    wrong: int
    error: float
    """The largest, as a fraction of the size of the terms."""


@dataclass(frozen=True, repr=False)
class Report:
    """The results of a check. It prints as a table."""

    results: tuple[Result, ...]
    """In the order of the answer, or else from the loss backwards."""
    tallies: tuple[Tally, ...] = ()
    """Only for the product's own lines and code."""
    missing: tuple[str, ...] = ()
    """The variables whose gradients an answer omits."""
    unverified: tuple[str, ...] = ()
    """One sentence for each thing that got no verdict, such as a branch that no point reached."""
    requires_all: bool = False
    """Whether a `missing` gradient fails the check."""

    @property
    def ok(self) -> bool:
        """Whether at least one result is right, and all others are right or skipped."""
        if self.requires_all and self.missing:
            return False
        return {r.status for r in self.results} - {Status.SKIPPED} == {Status.RIGHT}

    @property
    def first_wrong(self) -> str | None:
        """The name of the first wrong result."""
        return next((r.name for r in self.results if r.status is Status.WRONG), None)

    def as_json(self) -> dict[str, object]:
        """Return the report as `check --json` prints it."""
        results = [
            {"name": r.name, "line": r.line, "status": r.status.value, "hint": r.hint}
            | {"slip": r.slip, "details": list(r.details)}
            | r.describe_container()
            for r in self.results
        ]
        verdict = {"ok": self.ok, "first_wrong": self.first_wrong, "results": results}
        return {**verdict, "missing": list(self.missing), "unverified": list(self.unverified)}

    def __str__(self) -> str:
        failures = [r for r in self.results if r.status not in (Status.RIGHT, Status.SKIPPED)]
        explained = [r for r in failures if r.status is not Status.INHERITED]
        blocks = [
            self._format_summary_table(failures),
            *map(_format_explanation, explained[:_MAX_ROWS]),
            self._format_verdict(failures),
        ]
        return "\n\n".join(text for block in blocks if (text := "\n".join(block)))

    __repr__ = __str__

    def _format_summary_table(self, failures: list[Result]) -> Iterator[str]:
        """Return a table of the tallies or results, or only of `failures` if there are many."""
        if self.tallies:
            rows = [("Compared with the oracle", "Count", "Largest error", "Verdict")]
            for tally in self.tallies:
                verdict = f"{tally.wrong} wrong" if tally.wrong else "right"
                error = f"{tally.error:.0e}" if tally.error else "0"
                rows.append((tally.subject, str(tally.compared), error, verdict))
            return _format_table(rows, "<>><")
        listed = self.results if len(self.results) <= _MAX_ROWS else failures[:_MAX_ROWS]
        rows = [(r.format_position(), r.subject or r.name or "", r.status, "") for r in listed]
        if not any(row[0] for row in rows):
            return _format_table([row[1:] for row in rows], "<<<")
        return _format_table([("Line", "Claim", "Verdict", ""), *rows], "><<<")

    def _format_verdict(self, failures: list[Result]) -> Iterator[str]:
        """Yield the closing lines: what is unverified or missing, and a count of `failures`."""
        skipped = [r for r in self.results if r.status is Status.SKIPPED]
        yield from _format_skipped(skipped)
        yield from (f"Not verified: {sentence}" for sentence in self._list_unverified())
        if (count := len(failures)) > _MAX_ROWS:
            yield f"Only the first {_MAX_ROWS} of {count} problems are shown; --json lists all."
        if self.missing:
            names, hidden_count = self.missing[:_MAX_ROWS], len(self.missing) - _MAX_ROWS
            suffix = f" and {hidden_count} more" if hidden_count > 0 else ""
            yield f"Left out: the gradient with respect to {', '.join(names)}{suffix}."
        if not self.results:
            yield "Nothing was found to check."
        elif not failures and self.requires_all and self.missing:
            yield "All that was verified is right, but every gradient is required."
        elif len(skipped) == len(self.results):
            yield f"No line was verified: {len(skipped)} skipped."
        elif not (failures or skipped):
            yield "All that was verified is right." if self.unverified else "All right."
        else:
            counts = {s: sum(r.status is s for r in self.results) for s in Status}
            yield ", ".join(f"{count} {status}" for status, count in counts.items() if count) + "."

    def _list_unverified(self) -> Iterator[str]:
        """Yield the first `_MAX_ROWS` unverified items, and a count of the rest."""
        yield from self.unverified[:_MAX_ROWS]
        if len(self.unverified) > _MAX_ROWS:
            yield f"{len(self.unverified) - _MAX_ROWS} more items; --json lists all."


def _format_table(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    """Yield `rows` as lines. `alignments` has `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells).rstrip()


def _format_skipped(skipped: Sequence[Result]) -> Iterator[str]:
    """Yield one line for each reason among the `skipped` results, with its line numbers."""
    lines_by_hint: dict[str, dict[str, None]] = {}
    for result in skipped:
        lines_by_hint.setdefault(result.hint, {})[
            result.location.format_line() if result.location else ""
        ] = None
    for hint, lines in list(lines_by_hint.items())[:_MAX_ROWS]:
        yield f"Skipped: {', '.join(lines)}: {hint}."
    if len(lines_by_hint) > _MAX_ROWS:
        yield f"Skipped: lines for {len(lines_by_hint) - _MAX_ROWS} more reasons; --json lists all."


def _format_explanation(result: Result) -> Iterator[str]:
    """Yield the location, status and hint of `result`, and then its details."""
    prefix = f"{result.location}: " if result.location else ""
    yield f"{prefix}{result.subject or result.name or 'this'} is {result.status}: {result.hint}"
    yield from (f"    {detail}" for detail in result.details)
