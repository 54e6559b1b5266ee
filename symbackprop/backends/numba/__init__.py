"""The Numba back end: fused loops, printed from the index form.

    equations ─▶ loop statements ─▶ loop nests ─▶ kernels
           lowering            fusion       printing

Nothing here imports Numba; only the exported module does.
"""

from symbackprop.backends.numba.backend import NumbaBackend

__all__ = ["NumbaBackend"]
