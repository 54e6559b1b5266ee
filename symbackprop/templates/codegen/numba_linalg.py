"""Linear algebra through SciPy's LAPACK. An exported module contains the definitions that it uses.

Arrays are contiguous. LAPACK is column-major, so it sees the transpose of each matrix, and each
row of a right side as a column.
"""

import numpy as np
from numba_arrays import _declare_routine, _empty, _fill
from numba_compile import _jit_internal


@_jit_internal
def _create_status():
    """Return an array for the status that a routine reports."""
    return _empty((1,), np.intc)


_getrf = _declare_routine("lapack", "getrf")


_getrs = _declare_routine("lapack", "getrs")


_getc2 = _declare_routine("lapack", "getc2")


_potrf = _declare_routine("lapack", "potrf")


_trtrs = _declare_routine("lapack", "trtrs")


@_jit_internal
def _copy(out, array):
    """Copy the elements of `array` to the start of `out`."""
    target, source = out.flat, array.flat
    for k in range(array.size):
        target[k] = source[k]


@_jit_internal
def _factorize(factors, matrix):
    """Store the LU factors of `matrix` in the first rows of `factors`, and then the row swaps."""
    size = len(matrix)
    swaps = _empty((size,), np.intc)
    tolerance = max(2.0**-45, 2 * np.finfo(matrix.dtype).eps)
    _copy(factors, matrix)
    _getrf(factors.dtype, (size, size, factors.ctypes, size, swaps.ctypes, _create_status().ctypes))
    for k in range(size):
        factors[size, k] = swaps[k]
        # A pivot at the rounding error of the terms that cancelled in it means a singular matrix.
        cancelled = 0.0
        for j in range(k):
            cancelled += abs(factors[j, k] * factors[k, j])
        if abs(factors[k, k]) < tolerance * cancelled:
            factors[k, k] = 0


@_jit_internal
def _has_zero_pivot(factors):
    """Return whether the diagonal of `factors` has a 0."""
    zero_count = 0
    for k in range(factors.shape[1]):
        zero_count += factors[k, k] == 0
    return zero_count > 0


@_jit_internal
def _substitute(rows, factors, operation):
    """Solve for each of `rows`, in place, with a matrix's `factors` and LAPACK's `operation`."""
    size = factors.shape[1]
    swaps = _empty((size,), np.intc)
    for k in range(size):
        swaps[k] = factors[size, k]
    count, status = rows.size // size, _create_status().ctypes
    _getrs(
        rows.dtype,
        (operation, size, count, factors.ctypes, size, swaps.ctypes, rows.ctypes, size, status),
    )


@_jit_internal
def _solve(out, factors, right):
    """Store inv(A) @ b in `out` for each row b of `right`, given the `factors` of A."""
    _copy(out, right)
    _substitute(out, factors, ord("T"))


@_jit_internal
def _solve_transposed(out, factors, right):
    """Store inv(A).T @ b in `out` for each row b of `right`, given the `factors` of A."""
    _copy(out, right)
    _substitute(out, factors, ord("N"))


@_jit_internal
def _substitute_lower(rows, lower, operation):
    """Solve for each of `rows`, in place, with the triangular `lower` and LAPACK's `operation`."""
    size, status = len(lower), _create_status().ctypes
    options = ord("U"), operation, ord("N"), size, rows.size // size
    _trtrs(rows.dtype, (*options, lower.ctypes, size, rows.ctypes, size, status))


@_jit_internal
def _solve_lower(out, lower, right):
    """Store inv(`lower`) @ b in `out` for each row b of `right`."""
    _copy(out, right)
    _substitute_lower(out, lower, ord("T"))


@_jit_internal
def _solve_transposed_lower(out, lower, right):
    """Store inv(`lower`).T @ b in `out` for each row b of `right`."""
    _copy(out, right)
    _substitute_lower(out, lower, ord("N"))


@_jit_internal
def _inv(out, factors):
    """Store the inverse of the matrix with these `factors` in `out`."""
    _fill(out, 0)
    for k in range(len(out)):
        out[k, k] = 1
    _substitute(out, factors, ord("N"))


@_jit_internal
def _logdet(factors):
    """Return log|det A|, given the `factors` of A."""
    total = 0.0
    for k in range(factors.shape[1]):
        total += np.log(abs(factors[k, k]))
    return total


@_jit_internal
def _det_sign(factors):
    """Return the sign of the determinant of the matrix with these `factors`."""
    size, sign = factors.shape[1], 1.0
    for k in range(size):
        sign *= np.sign(factors[k, k]) * (1 if factors[size, k] == k + 1 else -1)
    return sign


@_jit_internal
def _det(factors):
    """Return the determinant of the matrix with these `factors`."""
    product = _det_sign(factors)
    for k in range(factors.shape[1]):
        product *= abs(factors[k, k])
    return product


@_jit_internal
def _adjugate(out, factors, matrix):
    """Store the transposed cofactors of `matrix` in `out`. It has these `factors`."""
    size = len(matrix)
    if not _has_zero_pivot(factors):
        _inv(out, factors)
        determinant = _det(factors)
        for k in range(out.size):
            out.flat[k] *= determinant
        return
    # With complete pivoting, only the last pivots vanish, and LAPACK replaces them by rounding
    # errors. det(A) inv(A) is accurate for that nearby matrix.
    nearby = _empty(factors.shape, matrix.dtype.type)
    rows, columns = _empty((size,), np.intc), _empty((size,), np.intc)
    _copy(nearby, matrix)
    status = _create_status().ctypes
    _getc2(matrix.dtype, (size, nearby.ctypes, size, rows.ctypes, columns.ctypes, status))
    for k in range(size):
        nearby[size, k] = rows[k]
    determinant = _det(nearby)
    _inv(out, nearby)
    for k in range(size - 1, -1, -1):
        other = columns[k] - 1
        determinant *= 1 if other == k else -1
        for row in range(size):
            out[row, k], out[row, other] = out[row, other], out[row, k]
    for k in range(out.size):
        out.flat[k] *= determinant


@_jit_internal
def _cholesky(out, matrix):
    """Store the lower Cholesky factor of `matrix` in `out`, with a zero pivot if it has none."""
    size = len(matrix)
    for row in range(size):
        for column in range(size):
            out[row, column] = matrix[row, column] if column <= row else 0
    status = _create_status()
    _potrf(out.dtype, (ord("U"), size, out.ctypes, size, status.ctypes))
    if status[0]:
        out[0, 0] = 0
