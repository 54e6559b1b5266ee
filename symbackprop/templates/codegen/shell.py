"""Runtime helpers that all back ends share. An exported module contains those that it uses."""

import unicodedata

import numpy as np


def _parse_sizes(sizes, required, others):
    """Return the `required` values in `sizes`. `others` maps each other size to its fixed value."""
    # Python passes the keyword ℓ as l.
    declared_names = {unicodedata.normalize("NFKC", name): name for name in (*required, *others)}
    declared_names.update((name, name) for name in (*required, *others))
    expected = ", ".join(required) or "none"
    values = {}
    for name, value in sizes.items():
        if name not in declared_names:
            raise ValueError(f"there is no size {name}; init_params needs {expected}")
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"the size {name} must be a positive integer, not {value!r}")
        if others.get(name) not in (None, value):
            raise ValueError(f"the model fixes the size {name} at {others[name]}, not {value}")
        values[declared_names[name]] = int(value)
    for name in required:
        if name not in values:
            raise ValueError(f"the size {name} is missing; init_params needs {expected}")
    return [values[name] for name in required]


def _normalize_sum(values, total, axis):
    """Return the positive `values`, shifted or scaled so that they sum to `total` along `axis`."""
    if total == 0:
        return values - values.mean(axis, keepdims=True)
    return values * (total / values.sum(axis, keepdims=True))


def _reject_unknown_inputs(keywords):
    if keywords:
        raise ValueError(f"this function takes no input named {', '.join(keywords)}")


def _symmetrize(matrix):
    """Return the symmetric part of each matrix in `matrix`."""
    return (matrix + matrix.mT) / 2


def _move_near_identity(matrix):
    """Return I plus `matrix` scaled to the norm 1/2, whose symmetric part is positive definite."""
    norm = np.linalg.norm(matrix, axis=(-2, -1), keepdims=True)
    return np.eye(matrix.shape[-1]) + matrix / (2 * norm)
