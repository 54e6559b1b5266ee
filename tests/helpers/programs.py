"""Programs made of hand-written statements, which no pass has seen."""

from symbackprop.backends.sizes import find_required_inputs
from symbackprop.ir.exports import Export, ParamDict
from symbackprop.ir.function import Function
from symbackprop.ir.program import Program
from symbackprop.ir.tensors import make_derivative


def build_program(model, forward, variables=(), backward=()):
    """Return the program of `forward`, in which `backward` assigns the gradients of `variables`."""
    gradients = {variable: make_derivative(model.loss, variable) for variable in variables}
    primal = Function.from_model(model).replace_body(forward)
    gradient = Function.from_body(
        backward, [model.loss, *gradients.values()], batch_reduction="mean"
    )
    output = Function.from_body((), [model.output])
    params = ParamDict("params", {param: param for param in model.params})
    required = find_required_inputs(model, primal, [model.output])
    exports = (
        Export("loss_and_grad", gradient, (params, *model.inputs), (model.loss, gradients)),
        Export("loss", gradient, (params, *model.inputs), model.loss),
        Export(
            "predict", output, (params, *(t for t in model.inputs if t in required)), model.output
        ),
    )
    return Program(model, primal, (gradient, output), exports)
