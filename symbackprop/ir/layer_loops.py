"""A loop over layers, of which a function holds a single iteration as straight-line equations.

    a_in = a_1                       a_in = a_1
    z = W @ a_in + b                 for W, b in [(W_2, b_2), ..., (W_9, b_9)]:
    a = tanh(z)          stands for      z = W @ a_in + b
    a_out = a                            a = tanh(z)
                                         a_in = a_out = a

Unlike a `Scan`, it stacks no arrays, and its body may contain a `Scan`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from symbackprop.ir.nodes import ElementwiseFunction
from symbackprop.ir.tensors import Tensor

BARRIER = ElementwiseFunction("(barrier)")
"""The identity function, which no pass looks through. It is never printed."""


@dataclass(frozen=True, eq=False)
class LayerLoop:
    """What changes between the `count` iterations of a loop."""

    count: int
    carries: Mapping[Tensor, Tensor]
    """For each value that an iteration receives, the one that it passes to the next."""
    params: Mapping[Tensor, tuple[Tensor, ...]]
    """For each parameter of the body, the model's parameter in each iteration."""
    invariants: tuple[Tensor, ...] = ()
    """The body's copies of outer values. Their gradients are summed over the iterations."""

    @property
    def carried_tensors(self) -> tuple[Tensor, ...]:
        return (*self.carries, *self.carries.values())
