"""A lambdified module and its functions can be sent to another process."""

import inspect
import pickle
import subprocess
import sys

PROGRAM = """
import pickle, sys
function, module, params = pickle.load(sys.stdin.buffer)
print(repr(float(function(params, 0.5, 1.0)[0])), repr(float(module.loss(params, 0.5, 1.0))))
"""


def test_function_and_module_are_unpickled_in_a_new_process(derived):
    module = derived("simple-case").lambdify()
    params = module.init_params(seed=0)
    payload = pickle.dumps((module.loss_and_grad, module, params))
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], input=payload)
    assert list(map(float, output.split())) == [module.loss(params, 0.5, 1.0)] * 2


def test_function_keeps_its_signature_and_source(derived):
    function = derived("simple-case").lambdify().loss_and_grad
    assert list(inspect.signature(function).parameters) == ["params", "x", "y"]
    assert "def loss_and_grad" in inspect.getsource(function)
