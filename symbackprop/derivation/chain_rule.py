"""The chain rule in partial derivatives, which is the first line of each step."""

from collections.abc import Mapping, Sequence

from sympy import Expr

from symbackprop.autodiff.reverse_sweep import ReverseSweep, Use
from symbackprop.autodiff.transpose import Contribution
from symbackprop.ir.arithmetic import multiply, split_terms
from symbackprop.ir.equations import Equation
from symbackprop.ir.nodes import Entry, Partial, make_plus, make_sum
from symbackprop.ir.tensors import Index, Tensor
from symbackprop.ir.traversal import (
    create_fresh_index,
    get_free_indices,
    get_index_names,
    iterate_entries,
    substitute,
)


class ChainRule:
    """Writes the uses in `sweep` as products of a gradient and a `Partial`."""

    def __init__(self, sweep: ReverseSweep) -> None:
        self._sweep = sweep
        self._root_terms: dict[Tensor, list[Expr]] = {}
        """For each tensor, the terms of the output's equation that read it."""
        for equation in filter(sweep.is_root, sweep.equations):
            for term in split_terms(equation.body):
                for tensor in {entry.tensor for entry in iterate_entries(term)}:
                    self._root_terms.setdefault(tensor, []).append(term)

    def expand_use(self, use: Use, entry: Entry) -> Expr:
        """Return what `use` contributes to the gradient of `entry`, in partial derivatives."""
        sweep, equation = self._sweep, use.equation
        if sweep.is_root(equation) and sweep.is_pairing:
            return make_plus(term.expr for term in use.contributions)  # The upstream gradient.
        if sweep.is_root(equation):
            substitution = dict(zip(equation.indices, sweep.output_indices, strict=True))
            terms = make_plus(self._root_terms[entry.tensor])
            return Partial(substitute(terms, substitution, sweep.reserved_names), entry)
        if not equation.is_initial_state and {equation.target, entry.tensor} <= sweep.loop_tensors:
            # Each later iteration of a recurrence gets a term of its own.
            time, by_iteration = equation.indices[0], dict[Expr, list[Contribution]]()
            for contribution in use.contributions:
                by_iteration.setdefault(contribution.substitution[time], []).append(contribution)
            if not any(_is_summed(iteration, use.contributions) for iteration in by_iteration):
                return make_plus(
                    self._build_term(equation, contributions, entry, {time: iteration})
                    for iteration, contributions in by_iteration.items()
                )
        return self._build_term(equation, use.contributions, entry, {})

    def _build_term(
        self,
        equation: Equation,
        contributions: Sequence[Contribution],
        entry: Entry,
        fixed_indices: Mapping[Index, Expr],
    ) -> Expr:
        """Return the gradient of the result of `equation`, times its partial derivative by `entry`.

        The product is summed over each index that neither `fixed_indices` nor `contributions` fix.
        """
        sweep = self._sweep
        used_names = get_index_names(entry, *sweep.output_indices)
        substitution, summed_indices = dict(fixed_indices), list[Index]()
        for index in (index for index in equation.indices if index not in fixed_indices):
            value, *other_values = dict.fromkeys(term.substitution[index] for term in contributions)
            varies = other_values or _is_summed(value, contributions)
            if varies or not sweep.transposer.is_within(value, index.size):
                name = value.name if isinstance(value, Index) else index.name
                later = {i.name for i in equation.indices if i not in substitution and i != index}
                value = create_fresh_index(
                    index.size, used_names, later - {name}, preferred_name=name
                )
                used_names.add(value.name)
                summed_indices.append(value)
            substitution[index] = value
        result = substitute(equation.left, substitution)
        product = multiply(sweep.get_gradient_entry(result), Partial(result, entry))
        return make_sum(product, summed_indices)


def _is_summed(subscript: Expr, contributions: Sequence[Contribution]) -> bool:
    """Return whether any of `contributions` sums over an index of `subscript`."""
    indices = get_free_indices(subscript)
    return any(index in term.summed_indices for term in contributions for index in indices)
