"""The infix printer keeps exactly the parentheses that each target's precedence requires."""

import pytest

from symbackprop.ir.infix import InfixPrinter
from symbackprop.ir.nodes import Compare, Entry, Minus, Over, Plus, Times
from symbackprop.ir.printer import format_ir
from symbackprop.ir.tensors import Tensor

a, b, c = (Entry(Tensor(name)) for name in "abc")


class PythonPrinter(InfixPrinter):
    def _print_Entry(self, entry):
        return entry.tensor.name


@pytest.mark.parametrize(
    ("expr", "model_text", "python_text"),
    [
        (Plus(a, Minus(Plus(b, c))), "a - (b + c)", "a - (b + c)"),
        (Times(Plus(a, b), c), "(a + b)*c", "(a + b) * c"),
        (Times(a, Minus(b)), "a*(-b)", "a * -b"),
        (Over(Times(a, b), c), "a*b/c", "a * b / c"),
        (Over(a, Times(b, c)), "a/(b*c)", "a / (b * c)"),
        (Over(a, Minus(Times(b, c))), "a/(-b*c)", "a / (-b * c)"),
        (Minus(Minus(a)), "-(-a)", "-(-a)"),
        (Plus(Compare("<", a, b), c), "(a < b) + c", "(a < b) + c"),
    ],
)
def test_parentheses_follow_precedence(expr, model_text, python_text):
    assert format_ir(expr) == model_text
    assert PythonPrinter().format(expr) == python_text
