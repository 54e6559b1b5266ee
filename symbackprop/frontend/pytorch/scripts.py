"""The module and the example inputs that the `import` command names."""

import re
from math import prod
from types import ModuleType

import torch

from symbackprop.support.errors import ModelError, SourceLocation

_SHAPE_PATTERN = re.compile(r"(?P<sizes>[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*)?(?P<type>:int)?")
_BATCH_SIZE = 2
_MAX_ELEMENTS = 10**8


def create_example(shape: str) -> torch.Tensor:
    """Return a batch of inputs for `shape`, such as `1,28,28`, or `16:int` for integers."""
    match = _SHAPE_PATTERN.fullmatch(shape.replace(" ", ""))
    if not match:
        hint = "Give the sizes of one example, as in 1,28,28, or 16:int for integers."
        raise ModelError(f"{shape} is not an input shape", hint=hint)
    sizes = [_BATCH_SIZE, *map(int, re.findall("[0-9]+", match["sizes"] or ""))]
    if prod(sizes[1:]) > _MAX_ELEMENTS:
        raise ModelError(f"an input of shape {shape} has more than {_MAX_ELEMENTS:,} elements")
    generator = torch.Generator().manual_seed(0)
    if match["type"]:
        return torch.randint(2, sizes, generator=generator)
    return torch.rand(sizes, generator=generator)


def instantiate_module(script: ModuleType, name: str) -> torch.nn.Module:
    """Return the module `name` of `script`: an instance, or a call without arguments."""
    location = SourceLocation(str(script.__file__), 1)
    if name not in vars(script):
        raise ModelError(f"there is no class, function or module {name}", location)
    result = vars(script)[name]
    if callable(result) and not isinstance(result, torch.nn.Module):
        try:
            result = result()
        except Exception as error:
            hint = "Name an instance, or a function without arguments that returns one."
            message = f"{name}() fails: {type(error).__name__}: {error}"
            raise ModelError(message, location, hint) from error
    if not isinstance(result, torch.nn.Module):
        raise ModelError(f"{name} gives a {type(result).__name__}, not a torch.nn.Module", location)
    return result
