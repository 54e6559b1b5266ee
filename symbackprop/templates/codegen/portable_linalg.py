"""Linear algebra and special functions for PyTorch and JAX, where `xp` is the namespace.

Each target defines `_lu`, `_lu_solve`, `_get_identity`, `_is_known` and the special functions.
"""

# ruff: noqa: F821

import math

import numpy as xp


def _factorize(matrix):
    """Return the LU factors of `matrix`, the identity and the pivots, in the rows of one array."""
    lu, pivots = _lu(matrix)
    return xp.concatenate([lu, _get_identity(matrix), pivots[..., None, :]], -2)


def _get_diagonal(factors, message=None):
    """Return the diagonal of U in `factors`. Raise with `message` if it is known to have a 0."""
    diagonal = factors.diagonal(0, -2, -1)
    if message and _is_known((diagonal == 0).any()):
        raise _LinAlgError(message)
    return diagonal


def _solve(factors, right, message, transposed=False):
    """Return inv(A) @ `right`, given the `factors` of A. Raise with `message` if A is singular."""
    size = _get_diagonal(factors, message).shape[-1]
    return _lu_solve(factors[..., :size, :], factors[..., -1, :], right, transposed)


def _solve_transposed(factors, right, message):
    """Return inv(A).T @ `right`, with `factors` and `message` as for a solve with A itself."""
    return _solve(factors, right, message, transposed=True)


def _inv(factors, message):
    """Return the inverse of the matrix with these `factors`, or raise with `message`."""
    return _solve(factors, factors[..., factors.shape[-1] : -1, :], message)


def _logdet(factors, message):
    """Return log|det A|, given the `factors` of A. Raise with `message` if A is singular."""
    return xp.log(xp.abs(_get_diagonal(factors, message))).sum(-1)


def _get_signed_diagonal(factors):
    """Return the diagonal of U in `factors`, negated for each exchange of rows."""
    pivots, diagonal = factors[..., -1, :], _get_diagonal(factors)
    return xp.where(pivots == xp.ones_like(pivots).cumsum(-1), diagonal, -diagonal)


def _det_sign(factors):
    """Return the sign of the determinant of the matrix with these `factors`."""
    return xp.sign(_get_signed_diagonal(factors)).prod(-1)


def _det(factors):
    """Return the determinant of the matrix with these `factors`."""
    return _get_signed_diagonal(factors).prod(-1)


def _adjugate(factors, matrix):
    """Return the transposed cofactors of `matrix`, which has these `factors` or is singular."""
    determinant = _det(factors)[..., None, None]
    regular, is_singular = determinant * _inv(factors, None), determinant == 0
    if _is_known(~is_singular.any()):
        return regular
    # With distinct singular values, the unused branch stays differentiable.
    placeholder = _get_identity(matrix) * xp.ones_like(matrix).cumsum(-1)
    singular = _adjugate_by_svd(xp.where(is_singular, matrix, placeholder))
    return xp.where(is_singular, singular, regular)


def _correct_near_root(value, derivative, root, offset):
    """Return `value` or, at a small `offset` from its `root`, the integral of `derivative`."""
    is_near_root = xp.abs(offset) < 1 / 64
    half = xp.where(is_near_root, offset, 0) / 2
    middle, distance = root + half, math.sqrt(0.6) * half
    outer = derivative(middle - distance) + derivative(middle + distance)
    # Gaussian quadrature with three nodes.
    return xp.where(is_near_root, half / 9 * (5 * outer + 8 * derivative(middle)), value)


def _lgamma(z):
    """Return log|gamma(z)|, accurately also near its roots 1 and 2."""
    root = xp.clip(xp.round(z), 1, 2)
    return _correct_near_root(_gammaln(z), _psi, root, z - root)


def _digamma(z):
    """Return the derivative of log|gamma(z)|, accurately also near its positive root."""
    # The root is subtracted in two parts. The first is exact, and scaled to keep them apart.
    offset = (128 * z - 187) / 128 - 6.946449683623413e-4
    return _correct_near_root(_psi(z), _trigamma, 1.4616321449683623, offset)


def _polygamma(order, z):
    """Return the derivative of the digamma function of this `order`, which is at least 1."""
    sign, floor = (-1) ** order, xp.floor(z)
    value = _zeta(order + 1, xp.where(z < 0, 1 - z, z))
    # The reflection formula, for a negative z.
    above, below = xp.where(z < 0, z - floor, 1), xp.where(z < 0, floor + 1 - z, 1)
    reflected = _zeta(order + 1, above) + sign * (value - _zeta(order + 1, below))
    return -sign * math.factorial(order) * xp.where(z < 0, reflected, value)


def _trigamma(z):
    return _polygamma(1, z)


def _polygamma2(z):
    return _polygamma(2, z)


def _polygamma3(z):
    return _polygamma(3, z)


def _polygamma4(z):
    return _polygamma(4, z)


def _polygamma5(z):
    return _polygamma(5, z)
