"""Special functions of the NumPy back end. An exported module contains those that it uses."""

import functools
import math

import numpy as np
import scipy.special


def _one_minus_square(z):
    """Return 1 - z**2, without cancellation."""
    return (1.0 - z) * (1.0 + z)


def _erfc(z):
    """Return 1 - erf(z), without cancellation.

    The trapezoidal rule for the integral of exp(-t**2) / (t**2 + x**2) has an error below 1e-17 at
    the step 1/2, once the poles at t = ±ix are accounted for.
    """
    x = np.clip(np.abs(z), 1e-20, 28.0, dtype=np.float64)
    square = x * x
    total = sum(math.exp(-k * k / 4) / (square + k * k / 4) for k in range(12, 0, -1))
    value = np.exp(-square) * (x * total + 0.5 / x) / math.pi
    value -= (x < math.tau) * 2.0 / np.expm1(2 * math.tau * x)
    # Near 0 the pole term cancels the sum, and the Maclaurin series converges quickly.
    series = 0.0
    for k in range(8, -1, -1):
        series = 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1)) - square * series
    value = np.where(x < 0.25, 1.0 - x * series, value)
    return np.where(z < 0, 2.0 - value, value).astype(z.dtype)[()]


def _lgamma(z):
    """Return log|gamma(z)|. Near its roots 1 and 2, Gaussian quadrature of digamma is used."""
    value = np.asarray(scipy.special.gammaln(z))
    is_near_root = np.abs(np.abs(z - 1.5) - 0.5) < 1 / 64
    if is_near_root.any():
        x = np.asarray(z)[is_near_root].astype(np.float64)
        root = np.rint(x)
        nodes = root + np.outer([1 - math.sqrt(0.6), 1, 1 + math.sqrt(0.6)], (x - root) / 2)
        value[is_near_root] = (x - root) / 18 * np.dot([5, 8, 5], scipy.special.digamma(nodes))
    return value[()]


def _digamma(z):
    """Return the derivative of log|gamma(z)|."""
    return scipy.special.digamma(z)


def _polygamma(order, z):
    """Return the derivative of the digamma function of this `order`, which is at least 1."""
    x, sign = np.asarray(z, np.float64), (-1) ** order
    zeta = functools.partial(scipy.special.zeta, order + 1)
    value = zeta(np.where(x < 0, 1.0 - x, x))
    if np.any(x < 0):  # The reflection formula.
        floor = np.floor(x)
        value = np.where(x < 0, zeta(x - floor) + sign * (value - zeta(floor + 1.0 - x)), value)
    return (-sign * math.factorial(order) * value).astype(z.dtype)


_trigamma = functools.partial(_polygamma, 1)


_polygamma2 = functools.partial(_polygamma, 2)


_polygamma3 = functools.partial(_polygamma, 3)


_polygamma4 = functools.partial(_polygamma, 4)


_polygamma5 = functools.partial(_polygamma, 5)
