"""The kinds of error that a report can name. Their values are the `slip` of the JSON report."""

from enum import StrEnum


class ErrorKind(StrEnum):
    """A kind is reported only if its repair corrects the answer, or if it reproduces the answer."""

    SIGN = "sign"
    CONSTANT_FACTOR = "constant factor"
    DROPPED_TERM = "dropped term"
    EXTRA_TERM = "extra term"
    MISSING_FACTOR = "missing factor"
    EXTRA_FACTOR = "extra factor"
    MISSING_DERIVATIVE = "missing slope"
    EXTRA_DERIVATIVE = "extra slope"
    WRONG_DERIVATIVE_ARGUMENT = "slope at the wrong place"
    DIAGONAL_ONLY = "diagonal only"
    MISSING_PATH = "missing path"
    MISSING_TRANSPOSE = "missing transpose"
    WRONG_VARIABLE = "wrong variable"
    WRONG_SUBSCRIPT = "wrong subscript"
    MISSING_ASSUMPTION = "missing assumption"

    # These occur only as shape mismatches.
    EXTRA_TRANSPOSE = "extra transpose"
    MISSING_SUM = "missing sum"
    MISSING_BRACKETS = "missing brackets"
    MISSING_OUTER_PRODUCT = "missing outer product"
    WRONG_FACTOR_ORDER = "factors in the wrong order"
    ELEMENTWISE_FOR_MATMUL = "element-wise product for a matrix product"
    MATMUL_FOR_ELEMENTWISE = "matrix product for an element-wise product"
    OUTER_FOR_MATMUL = "outer product for a matrix product"
    OUTER_FOR_ELEMENTWISE = "outer for an element-wise product"
