"""The exceptions of the builder, beyond `ModelError`."""

from symbackprop.support.errors import ModelError


class ShapeError(ModelError):
    """Shapes or indices do not match. In an answer this is a wrong claim, not invalid input."""


class SizeAliasError(Exception):
    """Two dimensions are equal only once the values of fixed sizes are substituted.

    Later passes compare dimensions symbolically, so the client must rebuild the model with
    integers in place of those sizes.
    """
