"""Slices in typeset subscripts. The grammar reads the colon of `H + 1:2H` as a factor."""

from symbackprop.grading.documents.latex.syntax import MathNode, make_product


def split_slice(node: MathNode) -> list[MathNode | None] | None:
    """Return the parts of the subscript `node` between its colons, or None if it has no colon.

    An omitted part is None.
    """
    parts: list[list[MathNode]] = [[]]
    for term in node.children if node.kind == "sum" else (node,):
        is_negative = term.kind == "minus"
        runs: list[list[MathNode]] = [[]]
        for factor in (term.children[0] if is_negative else term).factors:
            if factor.kind == "colon":
                runs.append([])
            else:
                runs[-1].append(factor)
        first, *others = ([make_product(run)] if run else [] for run in runs)
        parts[-1] += [MathNode("minus", children=(*first,))] if is_negative and first else first
        parts += others
    return [_add_terms(terms) for terms in parts] if 1 < len(parts) <= 3 else None


def _add_terms(terms: list[MathNode]) -> MathNode | None:
    """Return the sum of `terms`, or None if there are none."""
    return MathNode("sum", children=tuple(terms)) if len(terms) > 1 else next(iter(terms), None)
