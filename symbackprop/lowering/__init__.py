"""Lowers index notation to array operations, and adds the batch axis."""

from symbackprop.lowering.batching import add_batch_axis
from symbackprop.lowering.program import lower_to_arrays

__all__ = ["add_batch_axis", "lower_to_arrays"]
