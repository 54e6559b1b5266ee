"""Reachability in directed graphs, whatever their vertices are."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def find_reachable(
    sources: Iterable[Vertex], get_successors: Callable[[Vertex], Iterable[Vertex]]
) -> set[Vertex]:
    """Return `sources` and every vertex that `get_successors` leads to from them."""
    reached = set(sources)
    pending = list(reached)
    while pending:
        for successor in get_successors(pending.pop()):
            if successor not in reached:
                reached.add(successor)
                pending.append(successor)
    return reached


def find_reachable_by_edges(
    sources: Iterable[Vertex], edges: Iterable[tuple[Vertex, Vertex]]
) -> set[Vertex]:
    """Return `sources` and every vertex that a path of `edges`, each (tail, head), leads to."""
    successors: dict[Vertex, list[Vertex]] = {}
    for tail, head in edges:
        successors.setdefault(tail, []).append(head)
    return find_reachable(sources, lambda vertex: successors.get(vertex, ()))
