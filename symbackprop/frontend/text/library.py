"""The constants, functions and layers of layers.model. Each is parsed on first use."""

import re
from functools import cache
from importlib.resources import files

from symbackprop.frontend.builder import ModelBuilder
from symbackprop.frontend.shaped_values import ShapedValue, make_view
from symbackprop.frontend.text import syntax
from symbackprop.frontend.text.lexer import tokenize_lines
from symbackprop.frontend.text.scope import Definition, Scope
from symbackprop.frontend.text.statements import parse_statements
from symbackprop.ir.names import choose_unused_name
from symbackprop.ir.tensors import Role, Tensor

FILE_NAME = "layers.model"
_DEFINITION_PATTERN = re.compile(
    r"^(?P<keyword>const|function|layer) (?P<name>\w+).*\n(?: .*\n)*", re.MULTILINE
)


@cache
def _index_definitions() -> dict[str, re.Match[str]]:
    """Return the match of each definition in the library's text, by name."""
    text = files("symbackprop.frontend").joinpath(FILE_NAME).read_text(encoding="utf-8")
    return {match["name"]: match for match in _DEFINITION_PATTERN.finditer(text)}


@cache
def _parse_definition(name: str) -> syntax.SyntaxNode:
    """Return the syntax tree of the library's definition of `name`, which must exist."""
    match = _index_definitions()[name]
    line_number = match.string.count("\n", 0, match.start()) + 1
    return parse_statements(tokenize_lines(match[0].splitlines(), FILE_NAME, line_number))[0]


def _find_syntax(name: str) -> syntax.SyntaxNode | None:
    """Return the syntax tree of the library's definition of `name`, or None."""
    return _parse_definition(name) if name in _index_definitions() else None


def list_library_names(*keywords: str) -> list[str]:
    """Return the names that the library defines with any of `keywords`, such as "layer"."""
    return [name for name, match in _index_definitions().items() if match["keyword"] in keywords]


def is_library_callable(name: str) -> bool:
    """Return whether the library has a function or a layer called `name`."""
    match = _index_definitions().get(name)
    return match is not None and match["keyword"] != "const"


def find_source(name: str) -> syntax.FunctionDefinition | syntax.LayerDefinition | None:
    """Return the syntax tree of the function or layer `name`, or None."""
    node = _find_syntax(name)
    return node if isinstance(node, syntax.FunctionDefinition | syntax.LayerDefinition) else None


def find_definition(name: str, scope: Scope) -> Definition | None:
    """Return the function or layer `name` for the file that `scope` belongs to, or None."""
    definitions = scope.state.library_definitions
    if name not in definitions and (source := find_source(name)):
        definitions[name] = Definition(source, scope.create_library_scope())
    return definitions.get(name)


def import_constant(name: str, builder: ModelBuilder) -> ShapedValue | None:
    """Return the library's constant `name`, or None. `builder` gains it unless it has the same."""
    match _find_syntax(name):
        case syntax.ConstantDefinition(_, _, syntax.NumberExpr(_, value)):
            equal_names = {t.name for t in builder.constants.values() if t.value == value}
            name = choose_unused_name([name], builder.used_names - equal_names)
            builder.used_names.add(name)
            tensor = Tensor(name, role=Role.CONST, value=value, introduced=True)
            return make_view(builder.constants.setdefault(name, tensor))
    return None
