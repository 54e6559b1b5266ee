"""Worked examples from books and courses. published.json credits each."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

import symbackprop as sb

CASES = json.loads(Path(__file__).with_name("published.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_printed_figures(case):
    net = sb.derive(sb.parse(case["model"])).lambdify(check=False)
    loss, grads = net.loss_and_grad(case["params"], **case["inputs"])
    assert loss == pytest.approx(case["loss"], abs=case["tolerance"])
    for name, printed in case["grad"].items():
        np.testing.assert_allclose(grads[name], printed, rtol=0, atol=case["tolerance"])


def test_the_built_in_two_two_two_network(derived):
    (case,) = (case for case in CASES if case["id"] == "mazur")
    params = json.loads((files("symbackprop") / "examples" / "two-two-two.json").read_text())
    x, y = params.pop("x"), params.pop("y")
    loss, grads = derived("two-two-two").lambdify(check=False).loss_and_grad(params, x, y)
    assert loss == pytest.approx(case["loss"], abs=case["tolerance"])
    np.testing.assert_allclose(grads["W_1"], case["grad"]["W1"], rtol=0, atol=case["tolerance"])
