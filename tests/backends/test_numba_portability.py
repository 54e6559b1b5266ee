"""Exported Numba files use only public interfaces, and run without the compiler."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from exported_modules import derive_text
from fit_polynomials import TEMPLATES, refit_templates

from symbackprop.backends import load_module

numba = pytest.importorskip("numba")

EVERY_KIND_OF_HELPER = """
input x[T, N], token[T] in V
param W[A, N, N], E[V, N], B[N, N]
z[t, a, i] = sum(x[t, k]*W[a, k, i] for k) + E[token[t], i]
K = B @ B.T + eye(N)
J = sum(erf(z)*tanh(z)) + max(softplus(z)) + logdet(K) + sum(solve(cholesky(K), x[0])^2)
"""


def test_the_runtime_names_no_private_part_of_numba():
    private = r"numba\.(core|np|cpython)\b|numba_xx|\.nrt\b|call_conv|_getvalue|make_array|fndesc"
    for path in TEMPLATES.glob("numba_*.py"):
        assert not re.search(private, path.read_text(encoding="utf-8")), path.name


def test_a_module_runs_with_the_compiler_disabled(tmp_path):
    derivation = derive_text(EVERY_KIND_OF_HELPER)
    for backend in ("numpy", "numba"):
        source = derivation.source(backend, check=False, functions=["loss_and_grad"])
        (tmp_path / f"with_{backend}.py").write_text(source, encoding="utf-8")
    code = """
import numpy as np, with_numba, with_numpy
for dtype in (np.float32, np.float64):
    shapes = (2, 3, 3), (5, 3), (3, 3), (2, 4, 3)
    W, E, B, x = (np.random.default_rng(0).normal(size=s).astype(dtype) for s in shapes)
    arguments = {"W": W, "E": E, "B": B}, x, [[0, 1, 1, 4]] * 2
    J, actual = with_numba.loss_and_grad(*arguments)
    expected_J, expected = with_numpy.loss_and_grad(*arguments)
    for a, e in [(J, expected_J), *((actual[name], expected[name]) for name in expected)]:
        assert a.dtype == dtype
        np.testing.assert_allclose(a, e, 0, 200 * np.finfo(dtype).eps * np.abs(e).max())
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_a_failed_compilation_is_not_repeated(monkeypatch):
    source = derive_text("param w\nJ = 5*w").source("numba", check=False)
    module, attempts = load_module(source), []

    def fail_compilation(*arguments, **options):
        attempts.append(arguments)
        raise numba.TypingError("unsupported operation")

    monkeypatch.setattr(module, "_compile_cached", fail_compilation)
    for _ in range(3):
        with pytest.raises(numba.TypingError, match="unsupported operation"):
            module.loss({"w": np.float64(2)})
    assert len(attempts) == 1


def test_the_script_reproduces_each_fitted_polynomial():
    texts = refit_templates()
    assert {path.name for path in texts} == {"numba_math.py", "numpy.py"}
    for path, text in texts.items():
        assert text == path.read_text(encoding="utf-8")
