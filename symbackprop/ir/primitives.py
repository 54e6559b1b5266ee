"""The registry of element-wise primitives: all that the compiler knows about each.

No record has a derivative. SymPy differentiates `sympy_function`, and the differentiation rule
reads a kernel's definition. The oracle keeps its own table of values, for independence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import sympy
from sympy import Expr
from sympy.codegen import cfunctions

from symbackprop.ir.nodes import ONE, Call, ElementwiseFunction, Entry, Minus, Over, Plus, Power
from symbackprop.ir.tensors import Tensor


class Domain(Enum):
    """The arguments for which a primitive has a finite value and derivative."""

    REAL = auto()
    POSITIVE = auto()
    ABOVE_MINUS_ONE = auto()
    ABOVE_ONE = auto()
    WITHIN_ONE = auto()
    """Between -1 and 1."""
    EXCEPT_NONPOSITIVE_INTEGERS = auto()
    EXCEPT_POLES = auto()
    """All but isolated points, none of which is a floating-point number."""


class ResultSign(Enum):
    """What is known about the sign of a primitive's floating-point result."""

    UNKNOWN = auto()
    NONNEGATIVE = auto()
    POSITIVE = auto()


@dataclass(frozen=True)
class Primitive:
    """A function of one number that every back end can compute.

    It is either one of SymPy's, or a kernel: a function with a definition, which a back end
    computes in a way that neither overflows nor cancels. Only stabilization introduces kernels.
    """

    function: ElementwiseFunction
    sympy_function: Callable[[Expr], Expr] | None = None
    domain: Domain = Domain.REAL
    sign: ResultSign = ResultSign.UNKNOWN
    is_bounded: bool = False
    """Whether the result is finite for every argument but NaN."""
    can_overflow: bool = False
    """Whether computing it from a finite argument may overflow, if only on the way."""
    overflow_signs: frozenset[int] = frozenset()
    """The signs of the finite arguments for which the result itself may be infinite."""
    is_cheap: bool = False
    """Whether it costs no more than a few arithmetic operations."""
    numpy: str = ""
    """The NumPy ufunc. By default, code calls the runtime function `_name`."""
    numba: str = ""
    """The function that Numba compiles. By default, the runtime function `_name`."""
    latex: str = ""
    """The LaTeX operator, if there is one."""
    description: str = ""
    """What a document says about it, after its name, if readers may not know it."""

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def is_kernel(self) -> bool:
        return self.function.body is not None


REGISTRY: dict[str, Primitive] = {}
"""Every primitive and kernel, by name."""
PARAMETER = Entry(Tensor("z"))
"""The argument in a kernel's definition."""


def _register_primitive(primitive: Primitive) -> ElementwiseFunction:
    """Add `primitive` to the registry, and return its function."""
    REGISTRY[primitive.name] = primitive
    return primitive.function


def get_primitive(function: ElementwiseFunction) -> Primitive | None:
    """Return the record of `function`, or None if a model or the layer library defines it."""
    primitive = REGISTRY.get(function.name)
    return primitive if primitive and primitive.function == function else None


EXP = _register_primitive(
    Primitive(
        ElementwiseFunction("exp"),
        sympy.exp,
        sign=ResultSign.NONNEGATIVE,
        can_overflow=True,
        overflow_signs=frozenset([1]),
        numpy="np.exp",
        latex=r"\exp",
    )
)
LOG = _register_primitive(
    Primitive(
        ElementwiseFunction("log"), sympy.log, domain=Domain.POSITIVE, numpy="np.log", latex=r"\log"
    )
)
SQRT = _register_primitive(
    Primitive(
        ElementwiseFunction("sqrt"),
        sympy.sqrt,
        domain=Domain.POSITIVE,
        sign=ResultSign.NONNEGATIVE,
        numpy="np.sqrt",
        numba="np.sqrt",
    )
)
ABS = _register_primitive(
    Primitive(
        ElementwiseFunction("abs"),
        sympy.Abs,
        sign=ResultSign.NONNEGATIVE,
        is_cheap=True,
        numpy="np.abs",
        numba="np.abs",
    )
)
_register_primitive(
    Primitive(ElementwiseFunction("sin"), sympy.sin, numpy="np.sin", numba="np.sin", latex=r"\sin")
)
_register_primitive(
    Primitive(ElementwiseFunction("cos"), sympy.cos, numpy="np.cos", numba="np.cos", latex=r"\cos")
)
_register_primitive(
    Primitive(
        ElementwiseFunction("tan"),
        sympy.tan,
        domain=Domain.EXCEPT_POLES,
        numpy="np.tan",
        numba="np.tan",
        latex=r"\tan",
    )
)
TANH = _register_primitive(
    Primitive(
        ElementwiseFunction("tanh"), sympy.tanh, is_bounded=True, numpy="np.tanh", latex=r"\tanh"
    )
)
_register_primitive(
    Primitive(
        ElementwiseFunction("erf"),
        sympy.erf,
        can_overflow=True,
        description="is the Gauss error function",
    )
)
SIGN = _register_primitive(
    Primitive(
        ElementwiseFunction("sign"),
        sympy.sign,
        is_cheap=True,
        numpy="np.sign",
        description="is 1 for a positive number, −1 for a negative one, and 0 at 0",
    )
)
LOG1P = _register_primitive(
    Primitive(
        ElementwiseFunction("log1p"),
        cfunctions.log1p,
        domain=Domain.ABOVE_MINUS_ONE,
        numpy="np.log1p",
        description="is the logarithm of 1 plus its argument",
    )
)
EXPM1 = _register_primitive(
    Primitive(
        ElementwiseFunction("expm1"),
        cfunctions.expm1,
        can_overflow=True,
        overflow_signs=frozenset([1]),
        numpy="np.expm1",
        description="is the exponential of its argument, minus 1",
    )
)
SINH, COSH = (
    _register_primitive(
        Primitive(
            ElementwiseFunction(name),
            getattr(sympy, name),
            sign=sign,
            can_overflow=True,
            overflow_signs=frozenset([-1, 1]),
            numpy=f"np.{name}",
            numba=f"np.{name}",
            latex=f"\\{name}",
        )
    )
    for name, sign in [("sinh", ResultSign.UNKNOWN), ("cosh", ResultSign.POSITIVE)]
)
ASINH = _register_primitive(
    Primitive(ElementwiseFunction("asinh"), sympy.asinh, numpy="np.arcsinh")
)
for _name, _domain, _latex in [
    ("sin", Domain.WITHIN_ONE, r"\arcsin"),
    ("cos", Domain.WITHIN_ONE, r"\arccos"),
    ("tan", Domain.REAL, r"\arctan"),
    ("cosh", Domain.ABOVE_ONE, ""),
    ("tanh", Domain.WITHIN_ONE, ""),
]:
    _register_primitive(
        Primitive(
            ElementwiseFunction(f"a{_name}"),
            getattr(sympy, f"a{_name}"),
            domain=_domain,
            can_overflow=_name == "tan",  # Its derivative squares the argument.
            numpy=f"np.arc{_name}",
            numba=f"np.arc{_name}",
            latex=_latex,
        )
    )
_register_primitive(
    Primitive(
        ElementwiseFunction("erfc"),
        sympy.erfc,
        sign=ResultSign.NONNEGATIVE,
        can_overflow=True,
        numba="math.erfc",
        description="is the complementary error function",
    )
)


def _differentiate_log_gamma(order: int, x: Expr) -> Expr:
    """Return SymPy's derivative of this `order` of log|Γ| at `x`.

    It stays unevaluated at an exact `x`, where SymPy would compute a factorial of any size.
    """
    if order:
        return sympy.polygamma(order - 1, x, evaluate=x.is_Float)
    value = sympy.loggamma(x, evaluate=x.is_Float)
    return sympy.re(value, evaluate=x.is_Float) if x.is_negative else value


_LOG_GAMMA_DERIVATIVES = {
    "lgamma": "is the logarithm of the absolute value of the gamma function",
    "digamma": "is the logarithmic derivative of the gamma function",
    "trigamma": "is the derivative of the digamma function",
    **{f"polygamma{n}": f"is the digamma function’s derivative of order {n}" for n in range(2, 6)},
}
for _order, (_name, _description) in enumerate(_LOG_GAMMA_DERIVATIVES.items()):
    _register_primitive(
        Primitive(
            ElementwiseFunction(_name),
            partial(_differentiate_log_gamma, _order),
            domain=Domain.EXCEPT_NONPOSITIVE_INTEGERS,
            can_overflow=True,
            description=_description,
        )
    )

_z, _TWO = PARAMETER, sympy.Integer(2)
SIGMOID = _register_primitive(
    Primitive(
        ElementwiseFunction("sigmoid", _z, Over(ONE, Plus(ONE, Call(EXP, Minus(_z))))),
        sign=ResultSign.NONNEGATIVE,
        is_bounded=True,
        can_overflow=True,
    )
)
SOFTPLUS = _register_primitive(
    Primitive(
        ElementwiseFunction("softplus", _z, Call(LOG, Plus(ONE, Call(EXP, _z)))),
        sign=ResultSign.NONNEGATIVE,
    )
)
SECH_SQUARED = _register_primitive(
    Primitive(
        ElementwiseFunction("sech_squared", _z, Plus(ONE, Minus(Power(Call(TANH, _z), _TWO)))),
        sign=ResultSign.NONNEGATIVE,
        is_bounded=True,
        can_overflow=True,
    )
)
HYPOT1 = _register_primitive(
    Primitive(
        ElementwiseFunction("hypot1", _z, Call(SQRT, Plus(Power(_z, _TWO), ONE))),
        sign=ResultSign.POSITIVE,
    )
)
ONE_MINUS_SQUARE = _register_primitive(
    Primitive(
        ElementwiseFunction("one_minus_square", _z, Plus(ONE, Minus(Power(_z, _TWO)))),
        can_overflow=True,
        overflow_signs=frozenset([-1, 1]),
        is_cheap=True,
    )
)
ONE_OR_NAN = _register_primitive(
    Primitive(ElementwiseFunction("one_or_nan", _z, ONE), sign=ResultSign.POSITIVE, is_cheap=True)
)
"""In code, it is NaN where the argument is NaN."""
FINITE = _register_primitive(Primitive(ElementwiseFunction("finite", _z, _z), is_cheap=True))
"""In code, an infinity becomes the nearest finite number."""
NONZERO = _register_primitive(
    Primitive(ElementwiseFunction("nonzero", _z, _z), sign=ResultSign.POSITIVE, is_cheap=True)
)
"""In code, 0 becomes the smallest positive normal number. The argument is never negative."""

PRIMITIVES = {name: p.sympy_function for name, p in REGISTRY.items() if p.sympy_function}
"""SymPy's function for each primitive that is not a kernel."""
SYNONYMS = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"ar{name}": f"a{name}" for name in ("sinh", "cosh", "tanh")},
    **dict.fromkeys(["gammaln", "loggamma", "lngamma"], "lgamma"),
    "psi": "digamma",
    "ln": "log",
    "sgn": "sign",
}
"""The primitive that other libraries and books mean by each of these names."""
KERNELS = tuple(primitive.function for primitive in REGISTRY.values() if primitive.is_kernel)
