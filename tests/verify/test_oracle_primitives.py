"""The oracle's table of primitives, and the numerical derivatives of its values."""

from decimal import Decimal

import mpmath
import numpy as np
import pytest

from symbackprop.ir.nodes import ElementwiseFunction
from symbackprop.ir.primitives import REGISTRY
from symbackprop.verify.oracle.decimals import compute_exp, use_precision
from symbackprop.verify.oracle.primitives import ORACLE_PRIMITIVES
from symbackprop.verify.oracle.recorder import evaluate_call
from symbackprop.verify.oracle.sizes import Sizes
from symbackprop.verify.real_size.dual import Dual, apply_primitive


def test_every_primitive_has_a_record():
    names = {name for name, primitive in REGISTRY.items() if not primitive.is_kernel}
    assert ORACLE_PRIMITIVES.keys() == names


@pytest.mark.parametrize("name", ORACLE_PRIMITIVES)
@pytest.mark.parametrize("order", range(4))
def test_decimal_and_float_derivatives_agree(name, order):
    arguments = [0.03, 0.4, 1.5, 3.0]
    arguments += [1e-7] if ORACLE_PRIMITIVES[name].is_singular else [-0.7, -2.0]
    low, high = ORACLE_PRIMITIVES[name].domain or (-np.inf, np.inf)
    arguments = [x for x in arguments if low < x < high]
    function, sizes = ElementwiseFunction(name), Sizes({})
    with use_precision():
        expected = [float(evaluate_call(function, Decimal(x), order, sizes)) for x in arguments]
    actual = apply_primitive(name, np.array(arguments), order)
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


@pytest.mark.parametrize("name", ["tanh", "erf"])
@pytest.mark.parametrize("order", [0, 1])
def test_a_saturated_tangent_keeps_its_relative_accuracy(name, order):
    with mpmath.workdps(200):
        expected = float(mpmath.diff(getattr(mpmath, name), 15, order + 1))
    tangent = apply_primitive(name, Dual(15.0, 1.0), order).tangent
    np.testing.assert_allclose(tangent, expected, rtol=1e-12)


@pytest.mark.parametrize("digits", [39, 50, 79, 80, 119, 400])
def test_the_exponential_is_accurate_in_its_last_digit(digits):
    with use_precision(digits):
        for exponent in (-60, -50, -20, -11, -3, 0, 1, 2, 3):
            for numerator in (-69, -8, 7, 22, 69):
                x = (Decimal(numerator) / 7).scaleb(exponent)
                expected = x.exp()
                assert expected.next_minus() <= compute_exp(x) <= expected.next_plus()
