"""Reverse-mode differentiation: one rule, as linearization and then transposition."""
