"""Validation of dimensions: each is in range, and each named size can be found at call time."""

from collections.abc import Iterable, Mapping

from sympy import Expr, degree

from symbackprop.frontend.limits import MAX_SIZE
from symbackprop.ir.printer import format_ir
from symbackprop.ir.tensors import Size, Tensor
from symbackprop.ir.traversal import is_integer_valued, is_never_negative
from symbackprop.support.errors import ModelError, SourceLocation


def validate_dimension(
    dimension: Expr, sizes: Mapping[Size, int | None], location: SourceLocation | None
) -> None:
    """Raise at `location` unless `dimension` is an integer in `sizes` that can be in range."""
    if dimension in sizes and sizes[dimension] is None:
        return
    if dimension.is_Integer and 0 < int(dimension) <= MAX_SIZE:
        return
    if not (is_integer_valued(dimension) and dimension.free_symbols <= sizes.keys()):
        hint = "A size is a declared size name, an integer, or arithmetic on them."
        raise ModelError(f"{format_ir(dimension)[:40]} cannot be a size", location, hint)
    value = dimension.subs({s: sizes[s] for s in dimension.free_symbols if sizes[s] is not None})
    is_in_range = 0 < value <= MAX_SIZE if value.is_number else not is_never_negative(-value)
    if not is_in_range:
        hint = f"A size lies between 1 and {MAX_SIZE:,}."
        raise ModelError(f"{format_ir(value)[:40]} cannot be a size", location, hint)


def validate_sizes_are_inferable(
    sizes: Mapping[Size, int | None],
    tensors: Iterable[Tensor],
    locations: Mapping[str, SourceLocation | None],
) -> None:
    """Raise unless each of `sizes` without a value follows from the shapes of `tensors`.

    It must be the only unknown of a linear dimension, as in `N` or `2*N + 1`. `locations` has the
    declaration of each size.
    """
    dimensions = {dimension for tensor in tensors for dimension in tensor.shape}
    unknown = {size for size, value in sizes.items() if not value and size not in dimensions}
    while unknown:
        solved = set()
        for dimension in dimensions:
            variables = dimension.atoms(Size) & unknown
            is_univariate = len(variables) == 1 and dimension.is_polynomial(*variables)
            if is_univariate and degree(dimension, *variables) == 1:
                solved |= variables
        if not solved:
            name = next(size.name for size in sizes if size in unknown)
            message = f"the size {name} cannot be read from any array"
            hint = f"Make it an axis of an input or a parameter, or fix it: const {name} = 10"
            raise ModelError(message, locations[name], hint)
        unknown -= solved
