"""Splits source text, including pasted Unicode mathematics, into logical lines of tokens."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from symbackprop.frontend.limits import MAX_LINE_TOKENS, MAX_NAME_LENGTH, MAX_NESTING
from symbackprop.frontend.messages import join_locations
from symbackprop.support.errors import ModelError, SourceLocation


class SourceToken(NamedTuple):
    """A token, with its normalized text."""

    kind: str
    """NAME, NUMBER, PRIMES or RELATION, or else the same as `text`."""
    text: str
    location: SourceLocation


class LogicalLine(NamedTuple):
    """The tokens of one statement, which may span several physical lines."""

    indent: int
    tokens: list[SourceToken]


_HOMOGLYPHS = {"-": "−–—‐‑‒", "*": "·×⋅∙•∗⊙∘", "/": "÷∕⁄", "'": "′’ʹ", "^": "ˆ", "=": "＝"}
HOMOGLYPHS_TO_ASCII = str.maketrans(
    {glyph: character for character, glyphs in _HOMOGLYPHS.items() for glyph in glyphs}
)
"""Replaces one character by one, so that columns do not shift."""
_TOKEN_ALIASES = {"**": "^", "≤": "<=", "≥": ">=", "≠": "!=", "∞": "inf", "½": "0.5", "″": "''"}
_SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_SUBSCRIPT_PATTERN = re.compile("_?([₀-₉ₐ-ₜᵢ-ᵪⱼ]+)")
_TOKEN_PATTERN = re.compile(
    rf"""[\s\u200b-\u200f\u2060\ufeff\xad]+
    | (?P<comment>\#.*|;\s*(?:\#.*)?$)
    | (?P<continuation>\\\s*$)
    | (?P<NUMBER>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|½)
    | (?P<superscript>⁻?[{_SUPERSCRIPT_DIGITS}]+)
    | (?P<transpose>\.T\b|ᵀ|\^?⊤)
    | (?P<NAME>[^\W\d{_SUPERSCRIPT_DIGITS}ᵀ](?:[^\W{_SUPERSCRIPT_DIGITS}ᵀ]|[\u0300-\u036f])*|∞)
    | (?P<RELATION>[<>=!]=|[<>≤≥≠])
    | (?P<PRIMES>'+|″)
    | (?P<operator>\*\*|//|/\s*∂|[-+*/%@^=,:()\[\]∂⊗])
    | (?P<invalid>.)""",
    re.VERBOSE,
)
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
_INVALID_CHARACTER_HINTS = {
    "{}": "Group with ( ), subscript with [ ], and write a name like w_ij without braces.",
    "\\$": "This is not LaTeX: write sigma(z) for \\sigma(z), and a/b for \\frac{a}{b}.",
    "|‖": "Write abs(x) for an absolute value, and sqrt(sum(x^2)) for a norm.",
    "√": "Write sqrt(x).",
    "∑": "Write sum(x), or sum(x[i] for i).",
    ";": "Put each equation on a line of its own.",
    ".": "Only .T may follow a dot. Write exp(x) for np.exp(x), and sum(x) for x.sum().",
    "&": "To test two conditions, nest them: where(a > 0, where(b > 0, x, 0), 0).",
    "\0": "The file does not look like UTF-8 text. Save it as UTF-8.",
}


class LineStream:
    """An iterator over logical lines, with one line of lookahead."""

    def __init__(self, lines: Iterable[LogicalLine]) -> None:
        self._remaining = iter(lines)
        self.lookahead = next(self._remaining, None)

    def pop_line(self) -> LogicalLine:
        """Consume and return the next line, which must exist."""
        assert self.lookahead is not None
        line, self.lookahead = self.lookahead, next(self._remaining, None)
        return line

    def iterate_block(self, parent_indent: int) -> Iterator[LogicalLine]:
        """Consume and yield lines while they are indented by more than `parent_indent`."""
        while self.lookahead and self.lookahead.indent > parent_indent:
            yield self.pop_line()


def split_physical_lines(text: str) -> list[str]:
    """Return the lines of `text`, with any newline convention and without a byte-order mark."""
    return re.split("\r\n|[\r\n\u2028\u2029\x85]", text.removeprefix("\ufeff"))


def normalize_identifier(name: str) -> str:
    """Return the canonical form of `name`: `w₁` is `w_1`, and the italic `𝑥` is `x`. `ℓ` stays."""
    if name.isascii():
        return name
    segments = _SUBSCRIPT_PATTERN.sub(r"_\1", name).split("ℓ")
    return "ℓ".join(unicodedata.normalize("NFKC", segment) for segment in segments)


def locate_tokens(tokens: list[SourceToken]) -> SourceLocation:
    """Return the span from the first to the last of `tokens`."""
    return join_locations(tokens[0].location, tokens[-1].location)


def iterate_with_depth(tokens: Iterable[SourceToken]) -> Iterator[tuple[SourceToken, int]]:
    """Yield each of `tokens` with the number of brackets that are open after it."""
    depth = 0
    for token in tokens:
        depth += (token.kind in "([") - (token.kind in ")]")
        yield token, depth


def tokenize_lines(
    physical_lines: Iterable[str], file: str, first_line_number: int = 1
) -> Iterator[LogicalLine]:
    """Yield the logical lines in `physical_lines`, which start at `first_line_number` of `file`.

    A line continues while a bracket is open, or after a backslash.
    """
    tokens: list[SourceToken] = []
    open_brackets: list[SourceToken] = []
    indent = 0
    for line_number, line in enumerate(physical_lines, first_line_number):
        if not line and (open_brackets or not tokens):
            continue
        if not tokens:
            indent = len(line[: len(line) - len(line.lstrip())].expandtabs(4))
        is_continued = False
        for token in _tokenize_line(line, file, line_number):
            is_continued = token.kind == "continuation"
            if token.kind in "()[]":
                _match_bracket(token, open_brackets)
            if not is_continued:
                tokens.append(token)
            if len(tokens) > MAX_LINE_TOKENS:
                message = f"this line has more than {MAX_LINE_TOKENS:,} tokens"
                raise ModelError(message, tokens[0].location, "Split it into several.")
        if tokens and not open_brackets and not is_continued:
            yield LogicalLine(indent, tokens)
            tokens = []
    if open_brackets:
        bracket = open_brackets[-1]
        hint = f"Add the missing {_CLOSING_BRACKETS[bracket.text]}."
        raise ModelError(f"this {bracket.text} is never closed", bracket.location, hint)
    if tokens:
        yield LogicalLine(indent, tokens)


def _tokenize_line(line: str, file: str, line_number: int) -> Iterator[SourceToken]:
    """Yield the tokens of `line`, which is at `line_number` of `file`."""
    normalized_line = line if line.isascii() else line.translate(HOMOGLYPHS_TO_ASCII)
    for match in _TOKEN_PATTERN.finditer(normalized_line):
        kind = match.lastgroup
        if kind is None or kind == "comment":
            continue
        text = _TOKEN_ALIASES.get(match[0], match[0])
        location = SourceLocation(file, line_number, match.start() + 1, len(match[0]), line)
        if kind == "NAME":
            if len(text) > MAX_NAME_LENGTH:
                message = f"this name has more than {MAX_NAME_LENGTH} characters"
                raise ModelError(message, location, "Shorten it.")
            text = normalize_identifier(text)
            if not text.isidentifier():
                raise _make_character_error(next(c for c in match[0] if not c.isascii()), location)
            yield SourceToken(text if text in ("for", "in") else kind, text, location)
        elif kind == "operator":
            text = "".join(text.split())
            yield SourceToken(text, text, location)
        elif kind == "transpose":
            yield SourceToken(".T", ".T", location)
        elif kind == "superscript":
            yield SourceToken("^", "^", location)
            if text[0] == "⁻":
                yield SourceToken("-", "-", location)
            yield SourceToken("NUMBER", unicodedata.normalize("NFKC", text.lstrip("⁻")), location)
        elif kind == "invalid":
            raise _make_character_error(text, location)
        else:
            yield SourceToken(kind, text, location)


def _make_character_error(character: str, location: SourceLocation) -> ModelError:
    """Return the error for the invalid `character` at `location`."""
    printable = character if character.isprintable() else f"U+{ord(character):04X}"
    hints = (hint for group, hint in _INVALID_CHARACTER_HINTS.items() if character in group)
    hint = next(hints, "Remove it, or start a comment with #.")
    return ModelError(f"the character {printable} has no meaning here", location, hint)


def _match_bracket(token: SourceToken, open_brackets: list[SourceToken]) -> None:
    """Push the opening bracket `token` on `open_brackets`, or pop the one that it closes."""
    if token.text in _CLOSING_BRACKETS:
        open_brackets.append(token)
        if len(open_brackets) > MAX_NESTING:
            message = f"brackets nest more than {MAX_NESTING} deep"
            raise ModelError(message, token.location, "Assign the inner subexpressions to names.")
        return
    if not open_brackets:
        hint = "Remove it, or add the bracket that opens it."
        raise ModelError(f"this {token.text} closes nothing", token.location, hint)
    opening = open_brackets.pop()
    expected = _CLOSING_BRACKETS[opening.text]
    if token.text != expected:
        position = f"line {opening.location.line}, column {opening.location.column}"
        message = f"this {token.text} does not match the {opening.text} at {position}"
        raise ModelError(message, token.location, f"Close that one with {expected}.")
