"""Names the row sums that a gradient repeats along each row.

dS = P*(dP - sum(dO*O, axis=1))    becomes    D = sum(dO*O, axis=1),  dS = P*(dP - D)
"""

from collections.abc import Iterable, Iterator

from sympy import Expr

from symbackprop.document.printing.formulas import DisplayChain, make_chain
from symbackprop.document.symbol_table import MathSymbolTable
from symbackprop.ir.arithmetic import replace_subexpressions
from symbackprop.ir.array_nodes import AxisReduce, TensorRef, get_shape
from symbackprop.ir.derivation import Reason, Step
from symbackprop.ir.nodes import Compare, Entry, Reduce
from symbackprop.ir.tensors import Tensor
from symbackprop.ir.traversal import get_free_indices, walk


class RowSumNamer:
    """Abbreviates the row sums that the last lines of `steps` introduce, with free `symbols`.

    A display defines each name that it uses, so it is equivalent to the verified line.
    """

    def __init__(self, steps: Iterable[Step], symbols: MathSymbolTable) -> None:
        self._row_sums: dict[Tensor, tuple[Tensor, set[Tensor]]] = {}
        """For each gradient: the tensor of its row sums, and the tensors that those read."""
        for step in steps:
            line = step.lines[-1]
            if line.reason is not Reason.IDENTITY or len(line.uses) != 1 or step.given is not None:
                continue
            (identity,) = line.uses
            if isinstance(identity, Compare) and isinstance(identity.right, Reduce):
                name = symbols.choose_free_name("D", "Delta", "r")
                symbols.get_symbol(name)  # This reserves the name.
                row_sums = Tensor(name, step.left.tensor.shape[:-1], introduced=True)
                self._row_sums[step.left.tensor] = row_sums, _collect_operands(identity.right)

    def abbreviate_chains(self, chains: Iterable[DisplayChain]) -> Iterator[DisplayChain]:
        """Yield `chains` with names for their row sums, each after the definition of its name."""
        for left, rights in chains:
            if replacement := self._find_replacement(left, rights[-1][1] if rights else left):
                total, name = replacement
                yield make_chain(name, total)
                rights = [(op, replace_subexpressions(x, {total: name})) for op, x in rights]
            yield left, rights

    def _find_replacement(self, left: Expr, right: Expr) -> tuple[Expr, Expr] | None:
        """Return the row sums in `left = right` and the reference that replaces them, or None."""
        if not isinstance(left, Entry | TensorRef) or left.tensor not in self._row_sums:
            return None
        tensor, operands = self._row_sums[left.tensor]
        for node in walk(right):
            if isinstance(node, Reduce | AxisReduce) and _collect_operands(node) == operands:
                is_indexed = isinstance(left, Entry)
                subscripts = left.args[:-1] if is_indexed else left.args
                name = (Entry if is_indexed else TensorRef)(tensor, *subscripts)
                has_same_indices = set(get_free_indices(node)) == set(subscripts)
                if has_same_indices and get_shape(node) == get_shape(name):
                    return node, name
        return None


def _collect_operands(expr: Expr) -> set[Tensor]:
    """Return the tensors that `expr` reads, in index or in matrix notation."""
    return {node.tensor for node in walk(expr) if isinstance(node, Entry | TensorRef)}
