"""The signature of an exported function: its arguments, and the structure of its results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from symbackprop.ir.function import Function
from symbackprop.ir.tensors import Role, Tensor


@dataclass(frozen=True, eq=False)
class ParamDict:
    """The argument `name`: a dict with the keys and the shapes of the model's parameters."""

    name: str
    tensors: Mapping[Tensor, Tensor]
    """For each parameter, the tensor that holds the dict's value: itself, or its tangent."""


@dataclass(frozen=True, eq=False)
class Cache:
    """The residuals of a forward pass, which one export returns and another takes."""

    tensors: Mapping[Tensor, Tensor]
    """For each saved value or argument, the input as which the second export reads it."""
    is_batched: bool
    """Whether the first export takes a batch."""


Argument: TypeAlias = Tensor | ParamDict | Cache
Arguments: TypeAlias = tuple[Argument, ...]
Results: TypeAlias = "Tensor | Cache | tuple[Results, ...] | Mapping[Tensor, Results]"
"""A tree of results. A mapping is returned as a dict, with the names of its keys."""


def iterate_leaves(results: Results) -> Iterator[Tensor | Cache]:
    """Yield the leaves of `results`, from left to right."""
    if isinstance(results, Tensor | Cache):
        yield results
    else:
        for child in results if isinstance(results, tuple) else results.values():
            yield from iterate_leaves(child)


@dataclass(frozen=True, eq=False)
class Export:
    """The public function `name`, which takes `arguments` and returns outputs of `function`."""

    name: str
    function: Function
    arguments: Arguments
    """The parameters, any tangents, and inputs of the model; or a cache and upstream gradients."""
    results: Results

    @cached_property
    def argument_tensors(self) -> tuple[Tensor, ...]:
        """The tensors in `arguments`."""
        groups = ([a] if isinstance(a, Tensor) else a.tensors.values() for a in self.arguments)
        return tuple(tensor for group in groups for tensor in group)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The `arguments` that are single arrays."""
        return tuple(argument for argument in self.arguments if isinstance(argument, Tensor))

    @cached_property
    def cache(self) -> Cache | None:
        """The cache that is taken or returned. With one, a batch may have any number of axes."""
        items = (*self.arguments, *iterate_leaves(self.results))
        return next((item for item in items if isinstance(item, Cache)), None)

    @cached_property
    def result_tensors(self) -> tuple[Tensor, ...]:
        """The tensors in `results`, outside a cache."""
        return tuple(leaf for leaf in iterate_leaves(self.results) if isinstance(leaf, Tensor))

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        """The outputs of `function` that are returned. Saved arguments are not outputs."""
        is_returned = self.cache and self.cache not in self.arguments
        cached = self.cache.tensors if self.cache and is_returned else {}
        residuals = (value for value, residual in cached.items() if value != residual)
        return tuple(dict.fromkeys([*self.result_tensors, *residuals]))

    @cached_property
    def takes_batch(self) -> bool:
        """Whether some argument may have a batch axis."""
        return any(tensor.role is Role.INPUT for tensor in self.argument_tensors)

    @cached_property
    def is_scalar(self) -> bool:
        """Whether all arguments are scalars, and a single example gets no batch axis."""
        return not self.cache and not any(tensor.shape for tensor in self.argument_tensors)

    def is_per_example(self, output: Tensor) -> bool:
        """Return whether `output`, one of `outputs`, has a batch axis for a batch."""
        if self.function.batch_reduction:
            return bool(output.derivative_of and output.derivative_of[1].role is Role.INPUT)
        if self.cache and output in self.cache.tensors:
            return self.cache.tensors[output].role is Role.INPUT
        return self.takes_batch
