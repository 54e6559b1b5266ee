"""The SymPy classes that are translated by table: to a call, or to other SymPy."""

from collections.abc import Callable

import sympy
from sympy import Expr
from sympy.matrices import expressions as matrices

LIBRARY_FUNCTIONS = {
    sympy.Max: "max",
    sympy.Min: "min",
    sympy.atan2: "atan2",
    matrices.Trace: "trace",
    matrices.Inverse: "inv",
    matrices.Determinant: "det",
}
"""The function of the model language that each of these calls."""
ELEMENTWISE_MATRICES = (
    *(matrices.Identity, matrices.ZeroMatrix, matrices.OneMatrix, matrices.HadamardPower),
    *(matrices.MatrixSlice, matrices.DiagMatrix, matrices.DiagonalMatrix),
)
"""The matrices that are translated through SymPy's formula for their general element."""
EQUIVALENTS: dict[type, Callable[..., Expr]] = {
    sympy.sec: lambda x: 1 / sympy.cos(x),
    sympy.csc: lambda x: 1 / sympy.sin(x),
    sympy.cot: lambda x: 1 / sympy.tan(x),
    sympy.sech: lambda x: 1 / sympy.cosh(x),
    sympy.csch: lambda x: 1 / sympy.sinh(x),
    sympy.coth: lambda x: 1 / sympy.tanh(x),
    sympy.acot: lambda x: sympy.atan(1 / x),
    sympy.asec: lambda x: sympy.acos(1 / x),
    sympy.acsc: lambda x: sympy.asin(1 / x),
    sympy.acoth: lambda x: sympy.atanh(1 / x),
    sympy.beta: lambda a, b: sympy.gamma(a) * sympy.gamma(b) / sympy.gamma(a + b),
    sympy.factorial: lambda x: sympy.gamma(x + 1),
    sympy.gamma: lambda x: (
        sympy.exp(sympy.loggamma(x))
        * sympy.Piecewise((1, x > 0), (sympy.sign(sympy.sin(sympy.pi * x)), True))
    ),
    sympy.Heaviside: lambda x, middle: sympy.Piecewise((0, x < 0), (1, x > 0), (middle, True)),
    sympy.KroneckerDelta: lambda i, j, *_: sympy.Piecewise((1, sympy.Eq(i, j)), (0, True)),
    matrices.Adjoint: matrices.Transpose,
    **dict.fromkeys([sympy.re, sympy.conjugate, sympy.UnevaluatedExpr], lambda x: x),
}
"""What each of these means for real arguments."""
