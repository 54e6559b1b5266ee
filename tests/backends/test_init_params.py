"""The initialization of parameters."""

import numpy as np
import pytest
from exported_modules import export_module


@pytest.fixture(scope="module")
def net():
    return export_module(
        "const C = 300\ninput x[T, D]\nparam A[H, D], B[H, C], b[H], gamma[C], beta[C]\n"
        "J = sum(layer_norm(tanh(x @ A.T + b) @ B, gamma, beta)^3) + sum(A^2)"
    )


def test_scales_depend_on_how_parameters_are_used(net):
    params = net.init_params(D=400, H=25)
    assert params["A"].std() == pytest.approx(1 / 20, rel=0.05)
    assert params["B"].std() == pytest.approx(1 / 5, rel=0.05)
    assert (params["gamma"] == 1).all()
    assert max(abs(params["b"]).max(), abs(params["beta"]).max()) < 0.05


def test_values_depend_on_the_seed_and_not_on_unused_sizes(net):
    np.testing.assert_equal(net.init_params(1, D=2, H=3), net.init_params(1, D=2, H=3, T=9, C=300))
    assert (net.init_params(1, D=2, H=3)["A"] != net.init_params(2, D=2, H=3)["A"]).all()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"D": 2}, "the size H is missing"),
        ({"D": 2, "h": 3}, "there is no size h"),
        ({"D": 2, "H": 0}, "H must be a positive integer"),
        ({"D": 2, "H": 1.5}, "H must be a positive integer"),
        ({"D": 2, "H": 3, "C": 4}, "fixes the size C at 300"),
    ],
)
def test_invalid_sizes_are_reported(net, sizes, message):
    with pytest.raises(ValueError, match=message):
        net.init_params(**sizes)


def test_values_respect_assumptions_and_domains():
    net = export_module(
        "param a[D], b[D], c[D], s[D]\nassume a > 3\nassume b > 0\nassume b < 0.1\n"
        "assume sum(c) = 1\nJ = sum(log(a - 3) + log(b) + log(0.1 - b) + log(c) + sqrt(s))"
    )
    params = net.init_params(D=50)
    assert np.isfinite(net.loss(params))
    assert params["c"].sum() == pytest.approx(1)


def test_a_convolution_kernel_does_not_need_the_signal_length():
    net = export_module(
        "input x[N]\nparam k[K]\ny[i in 2*N] = sum(k[i - 2*j]*x[j] for j)\nJ = sum(y^2)"
    )
    assert net.init_params(K=400)["k"].std() == pytest.approx(1 / 20, rel=0.1)
