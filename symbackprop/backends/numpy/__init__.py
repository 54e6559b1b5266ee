"""The NumPy back end: passes over a program in array form, and then its printing."""

from symbackprop.backends.numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
