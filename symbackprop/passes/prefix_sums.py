"""Rewrites a cumulative sum as a recurrence, which takes linear time, as does its gradient.

c[i] = sum(Indicator(k <= i)*x[k] for k)  ->  for k: c_running[k] = c_running[k-1] + x[k]
                                              c[i] = c_running[i]
"""

from dataclasses import replace

from symbackprop.ir.equations import Equation, Scan, Statement, Statements
from symbackprop.ir.names import NameSupply
from symbackprop.ir.nodes import Compare, Entry, Indicator, Plus, Reduce, Times
from symbackprop.ir.tensors import Index, Tensor
from symbackprop.ir.traversal import get_free_indices


def convert_prefix_sums(statements: Statements, names: NameSupply) -> Statements:
    """Return `statements` with each cumulative sum outside a loop as a loop, named by `names`."""
    return tuple(new for statement in statements for new in _convert_statement(statement, names))


def _convert_statement(statement: Statement, names: NameSupply) -> list[Statement]:
    """Return the statements that replace `statement`. `names` allocates the name of a state."""
    match statement:
        case Equation(
            _, Reduce("sum", Times((Indicator(Compare("<=", k, Index() as i)), term)), (bound,))
        ) if k == bound and k.size == i.size and i not in get_free_indices(term):
            others = [index for index in statement.indices if index != i]
            name = names.allocate(f"{statement.target.name}_running")
            shape = tuple(index.size for index in (k, *others))
            state = Tensor(name, shape, introduced=True, location=statement.location)
            body = Plus(Entry(state, k - 1, *others), term)
            step = replace(statement, left=Entry(state, k, *others), body=body)
            return [Scan(k, (step,)), replace(statement, body=Entry(state, i, *others))]
    return [statement]
