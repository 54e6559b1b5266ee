"""Size limits of a model, and the errors that reject a model beyond them."""

from symbackprop.support.errors import ModelError, SourceLocation

MAX_DEPTH = 10_000
"""Layers in a built-in chain or MLP."""
MAX_EQUATIONS = 100_000
MAX_NESTING = 200
"""Depth of brackets, and of calls."""
MAX_EXPRESSION_DEPTH = 5 * MAX_NESTING + 10
"""Each pair of brackets may contain a sum, a negation, a product and a power."""
MAX_OPERATIONS = 100_000
"""Per equation, or per function with its calls inlined."""
MAX_INLINED_OPERATIONS = 5_000_000
"""Operations that inlining functions and layers adds to a model."""
MAX_LINE_TOKENS = 250_000
MAX_CHARACTERS = 20_000_000
MAX_NAME_LENGTH = 200
MAX_AXES = 16
MAX_SIZE = 10**12
MAX_EXPONENT = 10_000
MAX_DIGITS = 400


def make_equation_limit_error(location: SourceLocation | None) -> ModelError:
    """Return the error for the equation at `location`, which exceeds `MAX_EQUATIONS`."""
    message = f"the model has more than {MAX_EQUATIONS:,} equations"
    return ModelError(message, location, "Write repeated layers once, in a for block.")


def make_axis_limit_error(name: str, location: SourceLocation | None) -> ModelError:
    """Return the error for the tensor `name` at `location`, which exceeds `MAX_AXES`."""
    return ModelError(f"{name} has more than {MAX_AXES} axes", location, "Merge some with flatten.")


def make_operation_limit_error(location: SourceLocation | None) -> ModelError:
    """Return the error for the equation at `location`, which exceeds `MAX_OPERATIONS`."""
    message = f"after inlining, this equation has more than {MAX_OPERATIONS:,} operations"
    return ModelError(message, location, "Assign its subexpressions to names.")


def make_depth_limit_error(location: SourceLocation | None) -> ModelError:
    """Return the error for the expression at `location`, which nests too deeply."""
    hint = "Assign the inner subexpressions to names."
    return ModelError("the operations in this equation nest too deeply", location, hint)
