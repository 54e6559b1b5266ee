"""Keeps Python from running the cached bytecode of a module that has been replaced.

Python validates a `.pyc` file by the size of its source and its modification time in seconds.
"""

import glob
import time
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

_POLL_SECONDS = 0.05
_MAX_POLLS = 50  # FAT stores times in steps of 2 seconds.


def advance_modification_time(replacement: Path, original: Path) -> None:
    """Touch `replacement` until its modification time is in another second than `original`'s.

    That invalidates caches that we cannot locate, such as under another process's
    PYTHONPYCACHEPREFIX. It waits, because a time in the future would mislead build tools.
    """
    original_second = int(original.stat().st_mtime)
    for _ in range(_MAX_POLLS):
        if int(replacement.stat().st_mtime) != original_second:
            return
        time.sleep(_POLL_SECONDS)
        replacement.touch()


def remove_bytecode(source: Path) -> None:
    """Delete the `.pyc` files of `source`, for every interpreter and optimization level.

    They may remain from a deleted source file, or be of the type that Python never validates.
    """
    for directory in {source.parent / "__pycache__", Path(cache_from_source(source)).parent}:
        for cached in directory.glob(f"{glob.escape(source.stem)}.*.pyc"):
            with suppress(OSError):
                cached.unlink()
