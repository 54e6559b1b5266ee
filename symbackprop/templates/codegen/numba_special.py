"""Special functions for compiled loops. An exported module contains those that it uses."""

import math

import numpy as np
from numba_compile import _jit_inline, _jit_internal


@_jit_inline
def _one_minus_square(z):
    """Return 1 - z**2, without cancellation."""
    return (type(z)(1) - z) * (type(z)(1) + z)


# The Bernoulli numbers B_2, B_4, ..., B_16, for asymptotic series.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


@_jit_internal
def _digamma(z):
    """Return the derivative of log|gamma(z)|."""
    x, reflection = np.float64(z), 0.0
    if x < 0:
        fraction = x - np.rint(x)
        reflection = math.pi / np.tan(math.pi * fraction) if fraction else math.nan
        x = 1.0 - x
    # This is digamma(x) - digamma(root), term by term, so nothing cancels near the root.
    root = 1.4616321449683622
    offset = (x - root) - 9.549995429965697e-17
    y, shifted_root = x + 10.0, root + 10.0
    total = np.log1p(offset / shifted_root)
    if x < math.inf:
        total += offset / y / (2.0 * shifted_root)
        for k in range(10):
            total += offset / (x + k) / (root + k)
    power, root_power = 1.0, 1.0
    for k, bernoulli in enumerate(_BERNOULLI):
        power, root_power = power / y / y, root_power / shifted_root / shifted_root
        total += bernoulli / (2 * k + 2) * (root_power - power)
    return type(z)(total - reflection)


@_jit_internal
def _lgamma(z):
    """Return log|gamma(z)|. Near its roots 1 and 2, Gaussian quadrature of digamma is used."""
    x = np.float64(z)
    if not np.abs(np.abs(x - 1.5) - 0.5) < 1 / 64:
        return type(z)(math.lgamma(x))
    radius = (x - np.rint(x)) / 2
    center, offset = x - radius, radius * math.sqrt(0.6)
    total = 8 * _digamma(center) + 5 * (_digamma(center - offset) + _digamma(center + offset))
    return type(z)(radius * total / 9)


@_jit_internal
def _hurwitz_zeta(exponent, x):
    """Return the sum of (x + k)**-exponent over k >= 0, for x >= 0, by Euler-Maclaurin."""
    inverse = 1.0 / (x + 16.0)
    total = inverse ** (exponent - 1) * (1.0 / (exponent - 1) + inverse / 2.0)
    factor = exponent / 2.0 * inverse ** (exponent + 1)
    for k, bernoulli in enumerate(_BERNOULLI):
        total += bernoulli * factor
        n = 2 * k + 2
        factor *= (exponent + n - 1) * (exponent + n) / ((n + 1) * (n + 2)) * inverse * inverse
    for k in range(15, -1, -1):
        total += (1.0 / (x + k)) ** exponent
    return total


@_jit_internal
def _polygamma(order, z):
    """Return the derivative of the digamma function of this `order`, which is at least 1."""
    x, sign = np.float64(z), -1.0 if order % 2 else 1.0
    value = _hurwitz_zeta(order + 1, 1.0 - x if x < 0 else x)
    if x < 0:  # The reflection formula.
        floor = np.floor(x)
        value = sign * (value - _hurwitz_zeta(order + 1, floor + 1.0 - x))
        value += _hurwitz_zeta(order + 1, x - floor)
    for k in range(2, order + 1):
        value *= k
    return type(z)(-sign * value)


@_jit_inline
def _trigamma(z):
    return _polygamma(1, z)


@_jit_inline
def _polygamma2(z):
    return _polygamma(2, z)


@_jit_inline
def _polygamma3(z):
    return _polygamma(3, z)


@_jit_inline
def _polygamma4(z):
    return _polygamma(4, z)


@_jit_inline
def _polygamma5(z):
    return _polygamma(5, z)
