"""Special functions that NumPy lacks, for real arrays and for complex arrays near the real axis."""

import math
from typing import Any

import mpmath
import numpy as np

_STIRLING_SHIFT, _STIRLING_TERM_COUNT = 20, 8


def evaluate_erf(z: Any, is_complement: bool = False) -> Any:
    """Return the error function of `z` or, if `is_complement`, 1 minus it.

    Off the real axis, the defining integral is continued by Gaussian quadrature.
    """
    x = np.real(z)
    real_value = np.vectorize(math.erfc if is_complement else math.erf, otypes=[float])(x)
    if not np.iscomplexobj(z):
        return real_value
    y = np.imag(z)
    rule = np.polynomial.legendre.leggauss(1 if np.all(abs(y) < 1e-8) else 12)
    x = np.clip(x, -100, 100)  # The integrand underflows long before, and is NaN at infinity.
    integral = sum(w * np.exp(-((x + 0.5j * y * (1 + t)) ** 2)) for t, w in zip(*rule, strict=True))
    return real_value + (-1j if is_complement else 1j) * y * integral / math.sqrt(math.pi)


def evaluate_log_gamma(order: int, z: Any) -> Any:
    """Return the derivative of this `order` of log|Γ| at `z`."""
    z = np.asarray(z) + 0.0
    is_reflected = z.real < 0
    value = _sum_stirling_series(order, np.where(is_reflected, 1 - z, z))
    if not is_reflected.any():
        return value
    # |Γ(z)Γ(1 - z)| has the period 1.
    sign, floor = (-1) ** order, np.floor(z.real)
    below, above = (_sum_stirling_series(order, part) for part in (z - floor, floor + 1 - z))
    return np.where(is_reflected, below + sign * (above - value), value)


def measure_pole_distance(x: Any) -> Any:
    """Return the distance from `x` to the nearest pole of the gamma function."""
    return abs(x - np.minimum(np.rint(x), 0))


def _sum_stirling_series(order: int, z: Any) -> Any:
    """Return the derivative of this `order` of log Γ at `z`, whose real part is not negative."""

    def differentiate_power(base: Any, exponent: int, count: int) -> Any:
        coefficient = math.prod(range(exponent, exponent - count, -1))
        return coefficient * (1 / base) ** (count - exponent)

    def differentiate_log(argument: Any, count: int) -> Any:
        return differentiate_power(argument, -1, count - 1) if count else np.log(argument)

    y = z + _STIRLING_SHIFT
    total = differentiate_log(y, order - 1) if order else y * np.log(y) - y + math.log(math.tau) / 2
    total = total - differentiate_log(y, order) / 2
    for k in range(2, 2 * _STIRLING_TERM_COUNT + 1, 2):
        coefficient = float(mpmath.bernoulli(k)) / (k * (k - 1))
        total = total + coefficient * differentiate_power(y, 1 - k, order)
    return total - sum(differentiate_log(z + k, order) for k in range(_STIRLING_SHIFT))
