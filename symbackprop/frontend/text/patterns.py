"""Destructures the two sides of an assignment, and declared names with their shapes."""

from collections.abc import Iterator, Sequence

from symbackprop.frontend.text import syntax
from symbackprop.frontend.text.syntax import AssignmentStatement, SyntaxNode, quote_source
from symbackprop.support.errors import ModelError


def split_declarator(node: SyntaxNode) -> tuple[str, tuple[SyntaxNode, ...]]:
    """Return the name and the axes in `node`: `x[T, D]`, `label in C`, `stride=1` or `b[H]=0`."""
    match node.item if isinstance(node, syntax.RangedExpr) else node:
        case syntax.NameExpr(_, name):
            return name, ()
        case syntax.SubscriptExpr(_, syntax.NameExpr(_, name), axes):
            return name, axes
        case syntax.KeywordArgument(_, name, _, axes):
            return name, axes
    hint = "Write a name, with its shape if it has one: x[D]"
    raise ModelError(f"{quote_source(node)} cannot be declared", node.location, hint)


def split_left_side(node: SyntaxNode) -> tuple[syntax.NameExpr, tuple[SyntaxNode, ...]]:
    """Return the name and the subscripts of the assignment target `node`."""
    match node:
        case syntax.NameExpr():
            return node, ()
        case syntax.SubscriptExpr(_, base, subscripts):
            name, leading_subscripts = split_left_side(base)
            return name, leading_subscripts + subscripts
        case syntax.CallExpr():
            hint = f"To define a function, write: function {quote_source(node)} = ..."
        case _:
            hint = "The left side is a name, with or without indices: z, or z[i]."
    raise ModelError(f"{quote_source(node)} cannot be assigned", node.location, hint)


def get_right_side(statement: AssignmentStatement) -> SyntaxNode:
    """Return the single expression on the right of `statement`, or raise if there are several."""
    if len(statement.sides) > 2:
        hint = "Put each equation on a line of its own. Compare with ==."
        raise ModelError("an equation has one equals sign", statement.sides[2][0].location, hint)
    right, *others = statement.sides[1]
    if others:
        hint = "Put each equation on a line of its own, and write decimals with a point."
        raise ModelError("the right side has a comma outside brackets", others[0].location, hint)
    return right


def is_initializer(statement: AssignmentStatement) -> bool:
    """Return whether `statement` sets an initial state, as `h[-1] = ...` does."""
    _, subscripts = split_left_side(statement.sides[0][0])
    return bool(subscripts) and isinstance(subscripts[0], syntax.NegationExpr)


def iterate_assigned_names(statements: Sequence[SyntaxNode]) -> Iterator[syntax.NameExpr]:
    """Yield the names that `statements` assign, in order. Initial states do not count."""
    for statement in statements:
        if isinstance(statement, syntax.ForStatement):
            yield from iterate_assigned_names(statement.body)
        elif isinstance(statement, AssignmentStatement) and not is_initializer(statement):
            for name, subscripts in map(split_left_side, statement.sides[0]):
                _validate_left_subscripts(name.name, subscripts)
                yield name


def _validate_left_subscripts(name: str, subscripts: Sequence[SyntaxNode]) -> None:
    """Raise unless each of the `subscripts` of the assigned `name` declares an index."""
    for subscript in subscripts:
        if not isinstance(subscript, syntax.NameExpr | syntax.RangedExpr):
            message = f"{quote_source(subscript)} cannot be a subscript on the left"
            hint = (
                f"An equation defines every element, as in {name}[i] = ... "
                f"A recurrence starts at {name}[-1] and reads {name}[t-1]."
            )
            raise ModelError(message, subscript.location, hint)
