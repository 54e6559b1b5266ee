"""Runtime helpers of portable code. In an exported module, `xp` is the target's namespace."""

import numpy as xp


def _one_or_nan(z):
    """Return 1, or NaN where z is NaN: a factor that propagates NaN to a gradient."""
    return xp.where(xp.isnan(z), z, 1)


def _absorbing_multiply(a, b):
    """Return a * b, where 0 times infinity is 0. NaN propagates."""
    is_absorbed = ((a == 0) & xp.isinf(b)) | (xp.isinf(a) & (b == 0))
    return xp.where(is_absorbed, 0, a) * xp.where(is_absorbed, 0, b)


def _linear_scan(factors, terms, initial):
    """Return the rows s[t] = factors[t]*s[t - 1] + terms[t], where s[-1] is `initial`."""
    rows = [initial]
    for step in range(len(terms)):
        rows.append(factors[step] * rows[-1] + terms[step])
    return xp.stack(rows[1:])


def _adjugate_by_svd(matrix):
    """Return the transposed cofactors of `matrix`, which may be singular."""
    # adj(U diag(s) V) is ±V.T diag(c) U.T, where c[i] is the product of all s but s[i].
    left, values, right = xp.linalg.svd(matrix)
    is_diagonal = xp.diag(xp.ones_like(values.reshape(-1)[: matrix.shape[-1]])) > 0
    others = xp.where(is_diagonal, 1, values[..., None, :]).prod(-1)
    sign = xp.sign(xp.linalg.det(left @ right))[..., None, None]
    return sign * (right.mT * others[..., None, :]) @ left.mT
