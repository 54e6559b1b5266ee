import pytest

import symbackprop as sb
from symbackprop import backends, verify

MODEL = "input x\nparam w\nJ = (w*x)^2"
CALLS = {
    "render": lambda derivation, **options: derivation.render("latex", **options),
    "source": lambda derivation, **options: derivation.source(**options),
    "lambdify": lambda derivation, **options: derivation.lambdify(**options),
}


@pytest.fixture
def miscompiled(monkeypatch):
    """Return a derivation whose module is generated from a different model."""
    wrong_source = sb.derive(sb.parse(MODEL.replace("^2", "^3"))).source(check=False)
    monkeypatch.setattr(backends, "generate_module_source", lambda *_: wrong_source)
    return sb.derive(sb.parse(MODEL))


@pytest.mark.parametrize("method", CALLS)
def test_a_mismatch_raises_on_every_call_unless_check_is_false(method, miscompiled):
    for _ in range(2):
        with pytest.raises(sb.CheckFailed):
            CALLS[method](miscompiled)
        assert CALLS[method](miscompiled, check=False)


def test_the_jupyter_display_is_verified(miscompiled):
    with pytest.raises(sb.CheckFailed):
        miscompiled._repr_markdown_()


def test_verification_runs_once_and_only_when_requested(monkeypatch):
    calls, check_derivation = [], verify.check_derivation

    def record_call(*arguments, **keywords):
        calls.append(arguments)
        return check_derivation(*arguments, **keywords)

    monkeypatch.setattr(verify, "check_derivation", record_call)
    derivation = sb.derive(sb.parse(MODEL))
    for call in CALLS.values():
        call(derivation, check=False)
    assert not calls
    for call in CALLS.values():
        call(derivation)
    assert len(calls) == 1
