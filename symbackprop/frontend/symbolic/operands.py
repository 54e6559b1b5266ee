"""Shaped values that carry their text in the model language, from which a source is assembled."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sympy import Expr, Rational

from symbackprop.frontend import array_functions, operations
from symbackprop.frontend.builder import ModelBuilder
from symbackprop.frontend.shaped_values import ShapedValue, make_scalar
from symbackprop.ir import nodes
from symbackprop.ir.infix import ATOM, POWER, PRODUCT, SUM, InfixText, parenthesize
from symbackprop.ir.printer import format_ir


class Operand(NamedTuple):
    """A value of the builder, and the text that a model file would have for it."""

    value: ShapedValue
    text: str


def make_number(number: Expr) -> Operand:
    """Return the operand for `number`, which is rational, `pi`, infinite or a size."""
    if number.is_extended_negative:
        magnitude = make_number(-number)
        return Operand(make_scalar(nodes.Minus(-number)), InfixText(f"-{magnitude.text}", SUM))
    text = format_ir(number)
    if number.is_Rational and 1e-300 < number < 1e300 and Rational(repr(float(number))) == number:
        text = min(text, repr(float(number)), key=len)
    return Operand(make_scalar(number), InfixText(text, PRODUCT if "/" in text else ATOM))


def format_call(name: str, operands: Sequence[Operand]) -> str:
    """Return the text of a call of the function `name` on `operands`."""
    return f"{name}({', '.join(operand.text for operand in operands)})"


class OperandAlgebra:
    """Combines operands for the model of `builder`."""

    def __init__(self, builder: ModelBuilder) -> None:
        self.builder = builder

    def add(self, terms: Sequence[tuple[bool, Operand]]) -> Operand:
        """Return the sum of `terms`, each of which is subtracted if its flag is true."""
        values, text = [], ""
        for is_negated, term in terms:
            values.append(
                self._apply_elementwise(nodes.Minus, [term]) if is_negated else term.value
            )
            sign = (" - " if is_negated else " + ") if text else "-" * is_negated
            text += sign + parenthesize(term.text, PRODUCT)
        if len(values) > 1:
            values = [operations.apply_elementwise(self.builder, nodes.Plus, *values)]
        return Operand(values[0], InfixText(text, SUM))

    def multiply(self, factors: Sequence[Operand]) -> Operand:
        """Return the element-wise product of any number of `factors`."""
        if len(factors) < 2:
            return factors[0] if factors else make_number(nodes.ONE)
        texts = (parenthesize(f.text, POWER if n else PRODUCT) for n, f in enumerate(factors))
        return Operand(
            self._apply_elementwise(nodes.Times, factors), InfixText("*".join(texts), PRODUCT)
        )

    def divide(self, numerator: Operand, denominator: Operand) -> Operand:
        """Return the element-wise quotient of `numerator` by `denominator`."""
        text = f"{parenthesize(numerator.text, PRODUCT)}/{parenthesize(denominator.text, POWER)}"
        return Operand(
            self._apply_elementwise(nodes.Over, [numerator, denominator]), InfixText(text, PRODUCT)
        )

    def raise_power(self, base: Operand, exponent: Operand) -> Operand:
        """Return the element-wise power of `base` to `exponent`."""
        text = f"{parenthesize(base.text, ATOM)}^{parenthesize(exponent.text, ATOM)}"
        return Operand(
            self._apply_elementwise(nodes.Power, [base, exponent]), InfixText(text, POWER)
        )

    def multiply_matrices(self, left: Operand, right: Operand) -> Operand:
        """Return `left @ right`."""
        text = f"{parenthesize(left.text, PRODUCT)} @ {parenthesize(right.text, POWER)}"
        value = operations.matmul(self.builder, left.value, right.value)
        return Operand(value, InfixText(text, PRODUCT))

    def apply_primitive(self, name: str, argument: Operand) -> Operand:
        """Return the primitive `name` of each element of `argument`."""
        value = operations.apply_function(nodes.ElementwiseFunction(name), argument.value)
        return Operand(value, format_call(name, [argument]))

    def select(
        self, op: nodes.Relation, left: Operand, right: Operand, then: Operand, otherwise: Operand
    ) -> Operand:
        """Return `then` where `left op right` holds, and `otherwise` elsewhere."""
        sides = [left.value, right.value]
        value = array_functions.select_where(self.builder, sides, [op], then.value, otherwise.value)
        return Operand(
            value, f"where({left.text} {op} {right.text}, {then.text}, {otherwise.text})"
        )

    def _apply_elementwise(
        self, build: Callable[..., Expr], operands: Sequence[Operand]
    ) -> ShapedValue:
        """Return the node `build` of the broadcast elements of `operands`."""
        return operations.apply_elementwise(self.builder, build, *(o.value for o in operands))
