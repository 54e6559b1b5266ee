"""Evaluates the expressions of a derivation at values that the caller supplies."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from symbackprop.ir.array_nodes import ArrayNode
from symbackprop.ir.derivation import DerivationRecord
from symbackprop.ir.tensors import Index, Size, Tensor
from symbackprop.ir.traversal import get_free_indices, walk
from symbackprop.support.errors import ModelError
from symbackprop.verify.oracle.decimals import use_precision
from symbackprop.verify.oracle.evaluator import Evaluator
from symbackprop.verify.oracle.point_oracle import Oracle
from symbackprop.verify.oracle.sizes import Sizes, bind_indices


class DerivationValues:
    """The forward values, gradients and local derivatives of `derivation` at one example."""

    def __init__(self, derivation: DerivationRecord, values: Mapping[str, Any]) -> None:
        model = derivation.model
        arrays = {t: np.asarray(values[t.name], float) for t in (*model.params, *model.inputs)}
        self.sizes = _infer_sizes(model.sizes, arrays)
        point = {
            tensor: {position: Decimal(repr(float(x))) for position, x in np.ndenumerate(array)}
            for tensor, array in arrays.items()
        }
        with use_precision():
            self._evaluator = Evaluator(Oracle(derivation.forward, point, Sizes(self.sizes)))

    def __call__(self, expr: Expr, index_values: Mapping[Index, int] | None = None) -> Any:
        """Return `expr` in float64, with a leading axis for each index not in `index_values`."""
        evaluator = self._evaluator
        bindings = {index.name: value for index, value in (index_values or {}).items()}
        free = [index for index in get_free_indices(expr) if index.name not in bindings]
        lengths = evaluator.sizes.get_stored_shape(tuple(index.size for index in free))
        with use_precision():
            if any(isinstance(node, ArrayNode) for node in walk(expr)):
                rows = [
                    evaluator.evaluate_array(expr, bindings | bind_indices(free, position))
                    for position in np.ndindex(lengths)
                ]
                array = np.array(rows, float)
                return array.reshape(lengths + array.shape[1:])[()]
            grid = bind_indices(free, np.indices(lengths, sparse=True))
            values = evaluator.evaluate_indexed(expr, bindings | grid, len(free))
        return np.broadcast_to(np.asarray(values, float), lengths).copy()[()]


def evaluate_derivation(
    derivation: DerivationRecord, values: Mapping[str, Any]
) -> DerivationValues:
    """Return an evaluator for `derivation`, given `values` for one example's inputs and params."""
    return DerivationValues(derivation, values)


def _infer_sizes(
    declared: Mapping[Size, int | None], arrays: Mapping[Tensor, Any]
) -> dict[Size, int]:
    """Return the value of each size in `declared`, solved from the shapes of `arrays`."""
    known = {size: value for size, value in declared.items() if value is not None}
    axes = [pair for t, a in arrays.items() for pair in zip(t.shape, a.shape, strict=True)]
    axes.sort(key=lambda pair: len(pair[0].free_symbols) + len(pair[0].args))
    for dimension, length in axes:
        if len(unknown := dimension.free_symbols - known.keys()) == 1:
            (size,) = unknown
            residual = dimension.xreplace({s: sympy.Integer(n) for s, n in known.items()})
            candidates = [length] if residual == size else range(1, 4 * length + 64)
            solutions = (n for n in candidates if residual.subs(size, n) == length)
            if (solution := next(solutions, None)) is not None:
                known[size] = solution
    for size in declared:
        if size not in known:
            raise ModelError(f"the size {size.name} cannot be inferred from the values")
    return known
