"""Turns the position at which the parser stopped into a message and a hint."""

from symbackprop.frontend.messages import join_locations
from symbackprop.frontend.text.lexer import SourceToken
from symbackprop.support.errors import ModelError

_OPERAND_ENDS = ("NAME", "NUMBER", ")", "]", ".T")
_OPERAND_STARTS = ("NAME", "NUMBER", "(", "∂")
_UNEXPECTED_TOKEN_HINTS = {
    "for": "Put it inside a sum, prod, mean, max or min, as in sum(x[i] for i).",
    "in": "A range goes with an index, as in y[i in N] or sum(x[i] for i in N).",
    ":": "A slice goes in a subscript, as in x[1:N] or x[0::2].",
    "[": "There are no array literals. Declare an array with input, shared or param.",
}


def make_syntax_error(tokens: list[SourceToken], index: int) -> ModelError:
    """Return the error for the unexpected `tokens[index]`, or for a line that ends at `index`."""
    if index == len(tokens):
        last = tokens[-1]
        if last.kind == "PRIMES":
            return _make_prime_error(last)
        hint = "Finish it. To continue on the next line, put the right side in brackets."
        return ModelError(f"the line ends too soon, after {last.text}", last.location, hint)
    token = tokens[index]
    if index == 0:
        hint = "An equation reads name = value. To continue one, put its right side in brackets."
        if token.kind in ("/", "//", "%"):
            hint = "A comment starts with #."
        return ModelError(f"a line cannot start with {token.text}", token.location, hint)

    previous = tokens[index - 1]
    if "PRIMES" in (previous.kind, token.kind):
        return _make_prime_error(token if token.kind == "PRIMES" else previous)
    if previous.kind in _OPERAND_ENDS and token.kind in _OPERAND_STARTS:
        return _make_missing_operator_error(previous, token)
    hint = _UNEXPECTED_TOKEN_HINTS.get(token.kind, "A value may be missing here.")
    if token.kind == "=" and previous.kind in ("+", "-", "*", "/"):
        hint = "Each name is assigned once: give the new value a new name."
    elif token.kind == "=" and previous.kind in _OPERAND_ENDS:
        hint = "Compare with ==. If an equation starts here, a bracket above is still open."
    elif token.kind == "," and previous.kind in _OPERAND_ENDS:
        hint = "Commas separate arguments and subscripts. Write decimals with a point."
    return ModelError(f"{token.text} cannot follow {previous.text} here", token.location, hint)


def _make_prime_error(token: SourceToken) -> ModelError:
    """Return the error for the prime `token`, which does not follow a function name."""
    hint = "Write W.T for a transpose, and x_2 for a second x. A prime follows a function: g'(z)."
    return ModelError("a prime has no meaning here", token.location, hint)


def _make_missing_operator_error(previous: SourceToken, token: SourceToken) -> ModelError:
    """Return the error for the adjacent operands `previous` and `token`."""
    if token.location.line > previous.location.line:
        message = f"an operator or a comma is missing before {token.text}"
        hint = "If a new line starts here, close the bracket that is still open above."
        return ModelError(message, token.location, hint)
    left = {")": "(...)", "]": "a[...]", ".T": "A.T"}.get(previous.kind, previous.text)
    right = "(...)" if token.kind == "(" else token.text
    hint = f"Write {left}*{right} for a product"
    if token.text in ("if", "and", "or"):
        hint = "Write where(condition, a, b), and nest it to test several conditions"
    elif "NUMBER" not in (previous.kind, token.kind):
        hint += f", or {left} @ {right} for a matrix product"
        if previous.kind == "NAME":
            hint += ". A function needs brackets, as in tanh(z)"
    message = f"an operator is missing between {previous.text} and {token.text}"
    return ModelError(message, join_locations(previous.location, token.location), hint + ".")
