"""Runs PyTorch, JAX and minimal modules on NumPy arrays, and compares them with the default one."""

import numpy as np
import pytest

from symbackprop.function_selection import list_functions
from symbackprop.ir.tensors import Role

VARIANTS = ["torch", "jax", "minimal numpy", "minimal torch", "minimal jax"]
SIZES = [4, 5, 6, 7]


def load_variant(derivation, variant, functions=None):
    """Return the unverified module of `derivation` for `variant`, with the NumPy interface."""
    backend, artifacts = variant.removeprefix("minimal "), derivation._artifacts
    pytest.importorskip(backend)
    spec = artifacts.select_module(backend, functions, is_minimal=backend != variant)
    return artifacts.load_numpy_interface(spec)


def draw_arguments(model, dtype=np.float64, batch=3):
    """Return random parameters and a batch of inputs by name. Square matrices are near I."""
    rng = np.random.default_rng(0)
    sizes = {s: value or SIZES[n % 4] for n, (s, value) in enumerate(model.sizes.items())}

    def draw_array(tensor):
        shape = [batch] * (tensor.role is Role.INPUT) + [int(n.subs(sizes)) for n in tensor.shape]
        if tensor.classes is not None:
            return rng.integers(int(tensor.classes.subs(sizes)), size=shape)
        array = rng.uniform(0.2, 0.8, shape)
        if len(tensor.shape) > 1 and shape[-1] == shape[-2]:
            array = (array - 0.5) / 2 + np.eye(shape[-1])
        return np.asarray(array, dtype)

    return tuple({t.name: draw_array(t) for t in ts} for ts in (model.params, model.inputs))


def assert_trees_close(actual, expected, tolerance=1e-9):
    """Assert that two trees of tuples and dicts have arrays of equal dtype, shape and values."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = tuple(actual[key] for key in expected), tuple(expected.values())
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_trees_close(*pair, tolerance)
        return
    atol = tolerance * np.max(np.abs(expected), where=np.isfinite(expected), initial=1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=atol, strict=True)


def compute_results(derivation, module, functions, dtype):
    """Return the result of each of `functions` of `module`, by name, at random arguments."""
    artifacts, results = derivation._artifacts, {}
    params, inputs = draw_arguments(derivation.model, dtype)
    for export in artifacts._get_program(artifacts.select_module("numpy", functions).names).exports:
        if export.name == "backward":
            outputs, cache = results["forward"]
            upstream = outputs if isinstance(outputs, tuple) else [outputs]
            results |= {"forward": outputs, "backward": module.backward(cache, *upstream)}
        else:
            dicts = [params] * (len(export.arguments) - len(export.inputs))
            arrays = (inputs[tensor.name] for tensor in export.inputs)
            results[export.name] = getattr(module, export.name)(*dicts, *arrays)
    return results


def assert_variant_matches_numpy(derivation, variant, functions=None, dtype=np.float64):
    """Assert that `functions`, by default all, give the default module's results in `variant`."""
    functions = functions or list_functions(derivation.model)
    reference = derivation.lambdify(functions=functions, check=False)
    module = load_variant(derivation, variant, functions)
    actual, expected = (
        compute_results(derivation, each, functions, dtype) for each in (module, reference)
    )
    assert_trees_close(actual, expected, 1e-9 if dtype is np.float64 else 1e-3)
