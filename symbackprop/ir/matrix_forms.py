"""What documents print in matrix notation, and what the oracle needs to verify it."""

from dataclasses import dataclass
from enum import Enum, auto

from sympy import Expr

from symbackprop.ir.equations import Equation
from symbackprop.ir.tensors import Index, Size


@dataclass(frozen=True)
class MatrixForm:
    """`array[axes] == indexed`, whatever values the tensors hold, and for all other free indices.

    Those others select along leading axes, as in `h[t - 1]`, which reads as an `Entry` does.
    """

    array: Expr
    indexed: Expr
    axes: tuple[Index, ...]
    name: str
    """The tensor on the left side, for messages."""


@dataclass(frozen=True)
class MatrixEquation:
    """`left = right` in array form. `left` is a `TensorRef`, or an `Entry` if it is a scalar."""

    left: Expr
    right: Expr
    source: Equation


@dataclass(frozen=True)
class BatchPass:
    """The backward pass over a batch, in the order in which it is computed.

    A tensor that differs between examples keeps its name and gains an axis of length `size`: the
    first, or the second in a recurrence. Its gradient holds each example's own, so the gradient
    of a parameter divides by `size`. An `Equation` is one that has no matrix form.
    """

    size: Size
    equations: tuple[MatrixEquation | Equation, ...]


class MatrixRule(Enum):
    """What in the index form gives rise to an operation of the matrix form."""

    TRANSPOSE = auto()
    """The sum over `index` runs along the axis of `operands[0]` that a product would not take."""
    PRODUCT = auto()
    """The sum over `index`, which both `operands` share, is their matrix product."""
    OUTER = auto()
    """Nothing is summed, and each of the two `operands` has an index of its own."""
    ELEMENTWISE = auto()
    """The `operands` share `index`, and it is not summed."""
    SUM = auto()
    """`operands[0]` is summed over `index`, which the left side lacks."""
    ONE_HOT = auto()
    """`operands[0]`, a `OneHot`, is 1 where `index` equals the label."""


@dataclass(frozen=True)
class MatrixFact:
    """One application of a `MatrixRule`, which a document explains."""

    why: MatrixRule
    operands: tuple[Expr, ...]
    """In array form, without the transpose that is being explained."""
    index: Index | None = None
