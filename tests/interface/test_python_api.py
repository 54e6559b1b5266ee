import doctest
import inspect
import re
import sys
from pathlib import Path

import pytest
import sympy

import symbackprop as sb
from symbackprop import options
from symbackprop.frontend import list_example_names
from symbackprop.support.document_options import FORMATS

LINE = "input x, y\nparam w, b, unused\na = w*x + b\nJ = 1/2*(a - y)^2"


def test_the_public_names_and_the_docstring():
    assert all(getattr(sb, name) for name in dir(sb))
    assert not hasattr(sb, "no_such_name")
    assert doctest.testmod(sb, verbose=False) == (0, 3)


def test_the_example_in_the_manual_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert Path("derivation.html").exists()


def test_chain_and_mlp_take_the_options_of_the_commands():
    assert set(inspect.signature(sb.mlp).parameters) == {s.name for s in options.MODEL_OPTIONS}
    assert [p.name for p in sb.chain(depth=2).params] == ["w_1", "b_1", "w_2", "b_2"]
    assert sb.mlp([7, 5, 3], activation="relu").params[0].shape == (5, 7)


def test_a_gradient_is_one_step_in_plain_sympy():
    gradients = sb.derive(sb.chain(depth=5), wrt="x").gradients
    saved, x, w = sympy.symbols(["dJ/dz_1", "x", "w_1"])
    assert (gradients["w_1"], gradients["b_1"], gradients["x"]) == (saved * x, saved, saved * w)
    assert sb.derive(sb.parse(LINE)).gradients["unused"] == 0
    matrix = sb.derive(sb.mlp([4, 3, 2])).gradients["W_1"]
    assert {str(entry.base) for entry in matrix.atoms(sympy.Indexed)} == {"dJ/dz_1", "x"}


@pytest.mark.parametrize("name", list_example_names())
def test_every_parameter_has_a_gradient(name, derived):
    derivation = derived(name)
    model = derivation.model
    variables = model.params + (model.declared_inputs if model.is_layer else ())
    assert list(derivation.gradients) == [variable.name for variable in variables]
    assert all(sympy.latex(gradient) != "0" for gradient in derivation.gradients.values())


def test_the_module_in_memory_is_the_exported_one(derived, tmp_path):
    derivation = derived("simple-case")
    derivation.export(str(tmp_path / "net.py"))
    function = inspect.getsource(derivation.lambdify().loss_and_grad)
    assert function in (tmp_path / "net.py").read_text("utf-8")


def test_answers_as_text_and_as_a_function(derived):
    derivation = derived("simple-case")
    assert derivation.check(claims="dJ/dw_j = dJ/dz_j*a_k").ok
    assert derivation.check(claims="dJ/dw_j = dJ/dz_j*a_j").first_wrong == "w_j"
    assert derivation.check(derivation.lambdify().loss_and_grad).ok


def test_values_may_be_a_dict():
    values = {"x": 3, "y": 4, "w": 2, "b": 1, "unused": 0}
    assert "4.5" in sb.derive(sb.parse(LINE)).render(values=values)


def test_jupyter_shows_models_and_derivations(derived):
    derivation = derived("classifier")
    assert "softmax" in derivation.model._repr_markdown_()
    assert r"\partial" not in derivation.model._repr_markdown_()
    assert r"\partial" in derivation._repr_markdown_()
    assert repr(derivation) == "<Derivation of classifier: 4 gradients>"


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda d: sb.derive("chain"), "not a str"),
        (lambda d: sb.parse(b"J = 1"), "text of a model"),
        (lambda d: sb.parse("J = "), "<model>:1:"),
        (lambda d: sb.load("missing.model"), "missing.model"),
        (lambda d: sb.chain(depth=-1), "depth"),
        (lambda d: d.render("html5"), "Did you mean html?"),
        (lambda d: d.render("rst", titel="A"), "Did you mean title?"),
        (lambda d: d.render("rst", notation="tensor"), "matrix"),
        (lambda d: d.render("rst", values={"x": 1}), "y"),
        (lambda d: d.lambdify("fortran"), "numba"),
        (lambda d: d.figure("gif"), "svg"),
        (lambda d: d.check("dJ/dw_j = 1"), "claims="),
        (lambda d: d.check("a.model", claims="dJ/dw_j = 1"), "not both"),
    ],
)
def test_bad_input_raises_model_error(call, message, derived):
    with pytest.raises(sb.ModelError) as caught:
        call(derived("simple-case"))
    assert message in str(caught.value)


def test_a_loaded_model_is_never_overwritten(tmp_path):
    (path := tmp_path / "line.model").write_text(LINE)
    with pytest.raises(sb.ModelError, match="it is an input"):
        sb.derive(sb.load(path)).export(path)


def test_deep_nesting_leaves_the_recursion_limit_as_it_was():
    limit = sys.getrecursionlimit()
    derivation = sb.derive(sb.parse(f"param w\nJ = {'(1 + ' * 190}w{')' * 190}^2"))
    assert derivation.check().ok and derivation.gradients["w"] != 0
    assert all(derivation.render(format) for format in FORMATS)
    assert sys.getrecursionlimit() == limit
