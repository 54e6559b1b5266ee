"""The standard streams: results, and a progress indicator."""

import os
import sys
import threading
import time
from typing import Self

import click

from symbackprop.support.errors import ModelError

_PROGRESS_DELAY_SECONDS = 2.0


def print_result(result: str, as_file: bool = False) -> None:
    """Print `result` in the terminal's encoding or, if `as_file` is true, in UTF-8."""
    encoding = None if as_file else getattr(sys.stdout, "encoding", None)
    try:
        click.echo(result.encode(encoding or "utf-8", "backslashreplace"), nl=False)
    except OSError as error:
        # Python would fail again on what is left in the buffer as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise ModelError(f"cannot write the result: {error.strerror}") from error


class Progress:
    """Shows `stage` and the time on a terminal, once the work has lasted two seconds."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._display_progress, daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr and sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        if self._thread.is_alive():
            self._thread.join()

    def _display_progress(self) -> None:
        """Show the stage and the elapsed time until the work finishes, then clear the line."""
        start = time.monotonic()
        line = ""
        while not self._finished.wait(0.25 if line else _PROGRESS_DELAY_SECONDS):
            line = f"{self.stage}... {time.monotonic() - start:.0f} s".ljust(len(line))
            click.echo(f"\r{line}", nl=False, err=True)
        if line:
            click.echo(f"\r{' ' * len(line)}\r", nl=False, err=True)
