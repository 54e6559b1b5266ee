"""Runs the source of an exported module in memory."""

import hashlib
import linecache
import re
import sys
from importlib.util import find_spec
from types import ModuleType

from symbackprop.support.errors import ModelError

_REQUIREMENTS = {
    "numba": ("the numba back end needs Numba", "numba scipy"),
    "torch": ("the torch back end needs PyTorch", "torch"),
    "jax": ("the jax back end needs JAX", "jax"),
}
"""The error message and the packages to install, for each optional library."""


def load_module(source: str) -> ModuleType:
    """Return the module that `source` defines. Tracebacks and `inspect` can show its lines."""
    libraries = re.findall(r"^import (\w+)", source, re.MULTILINE)
    for library, (message, packages) in _REQUIREMENTS.items():
        if library in libraries and find_spec(library) is None:
            raise ModelError(message, hint=f"Install it: pip install {packages}")
    if "numba" in libraries:
        from symbackprop.backends.numba.cache import (
            load_cached_module,  # Numba's cache needs a real file.
        )

        return load_cached_module(source)
    name = f"symbackprop_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    module = ModuleType(name)
    module.__file__ = file = f"{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    if "torch" in libraries:
        sys.modules[name] = module  # `torch.compile` imports the module of each function.
    exec(compile(source, file, "exec"), vars(module))
    return module
