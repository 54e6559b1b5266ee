"""Reverse-mode differentiation, as a transformation of functions."""

from collections.abc import Sequence
from dataclasses import dataclass

from symbackprop.autodiff.linearize import Linearizer
from symbackprop.autodiff.reverse_sweep import ReverseSweep
from symbackprop.autodiff.transpose import Transposer
from symbackprop.ir.equations import Equation, Statements, eliminate_dead_code
from symbackprop.ir.function import Function
from symbackprop.ir.names import NameSupply
from symbackprop.ir.nodes import Entry
from symbackprop.ir.tensors import Index, Tensor, make_derivative
from symbackprop.ir.traversal import create_fresh_index, get_index_names
from symbackprop.simplify.gradients import MAX_INLINE_DEPTH, GradientBuilder


@dataclass(frozen=True)
class ReverseMode:
    """A choice of strategy for each stage of differentiation. New indices avoid `names`."""

    names: NameSupply
    linearizer: Linearizer
    transposer_type: type[Transposer] = Transposer
    builder_type: type[GradientBuilder] = GradientBuilder

    def create_sweep(
        self,
        function: Function,
        output: Tensor,
        variables: Sequence[Tensor],
        *,
        is_pairing: bool = False,
    ) -> ReverseSweep:
        """Return the sweep through `function` from `output` back to `variables`.

        `is_pairing` is as for `ReverseSweep`.
        """
        stages = self.linearizer, self.transposer_type
        return ReverseSweep(
            function, output, variables, *stages, self.names.used_names, is_pairing=is_pairing
        )

    def differentiate(
        self,
        function: Function,
        output: Tensor,
        variables: Sequence[Tensor],
        max_inline_depth: int = MAX_INLINE_DEPTH,
    ) -> Function:
        """Return a function that gives `output` and its derivatives with respect to `variables`.

        Its inputs are values of `function`. The composition of the two can be differentiated again.
        `max_inline_depth` is as for `GradientBuilder`.
        """
        sweep = self.create_sweep(function, output, variables)
        body = self.builder_type(sweep, (), max_inline_depth).build_statements()
        derivatives = [make_derivative(output, variable) for variable in variables]
        return Function.from_body(eliminate_dead_code(body, derivatives), [output, *derivatives])

    def differentiate_twice(
        self, function: Function, output: Tensor, variables: Sequence[Tensor]
    ) -> Function:
        """Return a function that gives the Hessian of the scalar `output`, block by block.

        `function` computes the gradients for `variables`. A block below the diagonal is the
        transpose of one above it.
        """
        gradients = [make_derivative(output, variable) for variable in variables]
        body: Statements = ()
        for row, (variable, gradient) in enumerate(zip(variables, gradients, strict=True)):
            body += self.differentiate(function, gradient, variables[row:]).body
            for other, other_gradient in zip(variables[:row], gradients, strict=False):
                block, indices = make_derivative(gradient, other), list[Index]()
                for size in block.shape:
                    used_names = get_index_names(*indices)
                    indices.append(create_fresh_index(size, used_names, self.names.used_names))
                rank = len(variable.shape)
                transposed = make_derivative(other_gradient, variable)
                source = Entry(transposed, *indices[rank:], *indices[:rank])
                body += (Equation(Entry(block, *indices), source),)
        blocks = [make_derivative(gradient, v) for gradient in gradients for v in variables]
        return Function.from_body(body, blocks)
