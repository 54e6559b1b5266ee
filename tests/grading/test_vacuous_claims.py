"""True claims that establish nothing leave their gradient missing, and cannot pass alone."""

import pytest
from check_tools import format_statuses, grade_claim_text

LINEAR = "input x, y;param w, b;z = w*x + b;J = (z - y)^2/2"
VECTOR = "input x[D];param W[D, D];J = sum((W @ x)^2)"
UNREACHABLE = "input x;param w, b;J = b^2 + where(exp(x) < -1, w*x, 0)"


def test_tautologies_leave_all_gradients_missing():
    names = ("w_k", "b_k", "w_j", "b_j")
    report = grade_claim_text("simple-case", ";".join(f"dJ/d{name} = dJ/d{name}" for name in names))
    assert sorted(report.missing) == sorted(names)
    assert not report.ok


@pytest.mark.parametrize(
    ("model", "claims"),
    [
        (LINEAR, "dJ/dw = 1*dJ/dw + 0"),
        (LINEAR, "dJ/dw = (dJ/dw + x)*exp(b)/exp(b) - x"),
        (LINEAR, "g = 2*dJ/dw;dJ/dw = g/2"),
        (LINEAR, "dJ/dw = dJ/db*x;dJ/db = dJ/dw/x"),
        (LINEAR, "dJ/dw = dJ/dz*x;dJ/dz = dJ/db;dJ/db = dJ/dw/x"),
        (LINEAR, "z = z;dz/dw = 2*dz/dw - dz/dw"),
        (VECTOR, "dJ/dW[i, k] = sum(where(j == k, dJ/dW[i, j], 0) for j)"),
        (VECTOR, "dJ/dW[i, k] = 12345 for k < 0"),
        (UNREACHABLE, "dJ/dw = 12345*(exp(x) < -1)"),
    ],
)
def test_an_answer_that_establishes_nothing_does_not_pass(model, claims):
    report = grade_claim_text(model, claims)
    assert set(format_statuses(report).split()) == {"unread"}, str(report)
    assert report.missing == (("W",) if model == VECTOR else ("w", "b"))
    assert report.as_json()["unverified"]


def test_a_tautology_beside_a_derivation_is_true_but_its_gradient_is_missing():
    report = grade_claim_text(LINEAR, "dJ/db = z - y;dJ/dw = dJ/dw")
    assert (format_statuses(report), report.missing) == ("right right", ("w",))
    assert report.unverified[0].startswith("line 2:")


@pytest.mark.parametrize(
    ("model", "claims"),
    [
        (LINEAR, "dJ/db = z - y;dJ/dw = dJ/db*x;dJ/db = dJ/dw/x"),
        (LINEAR, "dJ/db = dJ/dz;dJ/dw = 2*dJ/dw - (z - y)*x"),
        ("input x;param w, b;J = relu(w*x)", "dJ/db = 0;dJ/dw = x*(w*x > 0)"),
        ("input x;param w, b;J = where(x > b, w, 0)", "dJ/db = 0;dJ/dw = (x > b)"),
        ("param b;input x[D];p = softmax(relu(x) + b);J = p[0]", "dJ/db = 0"),
        (
            "input x[T];param w;for t in T:;    h[t] = h[t-1] + w*x[t];J = h[T-1]^2",
            "dJ/dh[t] = dJ/dh[t+1] for t < T - 1;dJ/dw = sum(dJ/dh[t]*x[t] for t)",
        ),
    ],
)
def test_substantive_claims_establish_their_gradients(model, claims):
    report = grade_claim_text(model, claims)
    assert report.ok, str(report)
    assert (report.missing, report.unverified) == ((), ())
