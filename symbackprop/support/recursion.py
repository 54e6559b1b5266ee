"""Raises interpreter limits during work on large, deeply nested expressions."""

import gc
import sys
from contextlib import ContextDecorator
from threading import Lock

# Expressions nest up to 200 deep, derivatives deeper, and SymPy takes many frames per level.
_RECURSION_LIMIT = 20_000
# Nodes hold no cycles. Collecting as often as Python does by default takes a fifth of the time.
_GC_THRESHOLD = 200_000


class _RaisedLimits(ContextDecorator):
    """Raises the limits of recursion and of the collector while any thread is inside."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._entry_count = 0
        self._saved_limit = 0
        self._saved_thresholds = gc.get_threshold()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._saved_limit = sys.getrecursionlimit()
                sys.setrecursionlimit(max(self._saved_limit, _RECURSION_LIMIT))
                self._saved_thresholds = young, *_ = gc.get_threshold()
                gc.set_threshold(young and max(young, _GC_THRESHOLD))
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                sys.setrecursionlimit(self._saved_limit)
                gc.set_threshold(*self._saved_thresholds)


allow_deep_recursion = _RaisedLimits()
