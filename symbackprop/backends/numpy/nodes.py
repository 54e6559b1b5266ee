"""The nodes that only the NumPy back end's passes introduce."""

from sympy import Expr

from symbackprop.ir.array_nodes import TensorRef
from symbackprop.ir.nodes import ElementwiseFunction, Node, make_argument_property
from symbackprop.ir.primitives import REGISTRY


def get_ufunc_name(function: ElementwiseFunction) -> str:
    """Return the NumPy ufunc that computes `function`, or "" if a runtime helper does."""
    return REGISTRY[function.name].numpy


class LogicalNot(Node):
    """True where `condition` is false, as it is for NaN."""

    __slots__ = ()
    __match_args__ = ("condition",)
    condition: Expr = make_argument_property(0)


class NotPositive(Node):
    """The condition `operand <= 0` of a `Where` whose result is NaN where `operand` is NaN."""

    __slots__ = ()
    __match_args__ = ("operand",)
    operand: Expr = make_argument_property(0)


class InPlace(Node):
    """The element-wise operation `value`, which writes its result over `buffer`."""

    __slots__ = ()
    __match_args__ = ("value", "buffer")
    value: Expr = make_argument_property(0)
    buffer: TensorRef = make_argument_property(1)
