"""Transformations of index form: numerical stabilization, guards and `diff` expansion."""
