"""The examples of docs/fitting.md run, and recover the parameters that generated their data."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytest.importorskip("scipy", reason="needs SciPy")

PAGE = Path(__file__).parents[2] / "docs" / "fitting.md"


def test_fits_recover_the_true_parameters():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        exec(code, names)
    assert all(names[fit].success for fit in ("regression", "likelihood", "matrix_free"))
    assert_allclose(names["curve"]["a"], [3, 1], rtol=0.01)
    assert_allclose(names["curve"]["k"], [2, 0.2], rtol=0.01)
    for name, expected in {"w": [0.5, -0.3, 0.1], "b": 1}.items():
        errors = names["standard_errors"][name]
        assert np.all(abs(names["estimate"][name] - expected) < 4 * errors)
        assert np.all(errors < 0.02)
    # Only an exact Hessian converges this fast.
    assert names["likelihood"].nit <= 8
    assert_allclose(names["matrix_free"].x, names["likelihood"].x, atol=1e-4)
