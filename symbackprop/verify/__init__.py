"""Compares derivations and code with an oracle that knows only the forward pass."""

from symbackprop.verify.self_check import check_derivation
from symbackprop.verify.values import DerivationValues, evaluate_derivation

__all__ = ["DerivationValues", "check_derivation", "evaluate_derivation"]
