"""Allocates names that collide with none in use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain, count


def choose_unused_name(preferred_names: Iterable[str], used_names: Collection[str]) -> str:
    """Return the first of `preferred_names` not in `used_names`, or the first with a number."""
    names = list(preferred_names)
    numbered = (f"{names[0]}_{number}" for number in count(2))
    return next(name for name in chain(names, numbered) if name not in used_names)


class NameSupply:
    """Hands out each name once. It avoids `used_names`, and the names of indices."""

    def __init__(self, used_names: Iterable[str], index_names: Collection[str] = ()) -> None:
        self.used_names = set(used_names)
        self._index_names = index_names
        self._collision_counts = Counter[str]()

    def copy(self) -> NameSupply:
        """Return a supply that avoids the same names, and allocates independently of this one."""
        return NameSupply(self.used_names, self._index_names)

    def allocate(self, *preferred_names: str, separator: str | None = None) -> str:
        """Return and reserve the first unused preferred name, or else the first with a number.

        `separator` precedes the number. By default the number joins a subscript: `a_x2`, `a_2`.
        """
        stem = preferred_names[0]
        if separator is None:
            separator = "" if "_" in stem and not stem[-1].isdigit() else "_"
        name = next(filter(self._is_unused, preferred_names), stem)
        while not self._is_unused(name):
            self._collision_counts[stem] += 1
            name = f"{stem}{separator}{self._collision_counts[stem] + 1}"
        self.used_names.add(name)
        return name

    def _is_unused(self, name: str) -> bool:
        """Return whether no tensor, size or index is called `name`."""
        return name not in self.used_names and name not in self._index_names
