"""Chooses the sizes and the points at which the oracle is evaluated."""
