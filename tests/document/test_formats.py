"""Escaping, fragments and user templates in the markup formats."""

import pytest
from document_cases import derive_cached, render_markup
from docutils import nodes
from docutils.core import publish_doctree
from markdown_it import MarkdownIt

from symbackprop.support.document_options import Options
from symbackprop.support.errors import ModelError

FORMATS = ["text", "rst", "docutils", "latex", "markdown", "myst"]
TITLES = [
    r"50% a_b_ \ <i> *c* `d` $e$ |f| [1]_ &amp; #",
    "1. first",
    "- x ::",
    ".. raw:: html",
    "====",
]


@pytest.mark.parametrize("title", TITLES)
def test_user_text_is_escaped(title):
    derivation = derive_cached(f"# {title}\nparam w\nJ = w^2")
    options = Options(title=title)
    rst = render_markup(derivation, "docutils", options)
    tree = publish_doctree(rst, settings_overrides={"halt_level": 2})
    for kind in (nodes.title, nodes.paragraph):
        node = next(tree.findall(kind))
        assert (node.astext(), len(node.children)) == (title, 1)
    for format in ("markdown", "myst"):
        tokens = MarkdownIt().parse(render_markup(derivation, format, options))
        texts = [[(c.type, c.content) for c in t.children] for t in tokens if t.type == "inline"]
        assert texts.count([("text", title)]) == 2


@pytest.mark.parametrize("format", FORMATS)
def test_fragment_has_no_title(format):
    derivation = derive_cached("simple-case")
    assert "Unusual" in render_markup(derivation, format, Options(title="Unusual"))
    assert "Unusual" not in render_markup(
        derivation, format, Options(title="Unusual", fragment=True)
    )


def test_template_can_be_overridden(tmp_path):
    (tmp_path / "page").mkdir()
    (tmp_path / "page/preamble.tex.jinja").write_text("% mine\n")
    (tmp_path / "page/text.txt.jinja").write_text("\n{% if %}")
    (tmp_path / "page/myst.md.jinja").write_text("{{ page.tilte }}")
    derivation, options = derive_cached("simple-case"), Options(templates=tmp_path)
    assert render_markup(derivation, "latex", options).startswith("% mine\n")
    with pytest.raises(ModelError, match=r"text\.txt\.jinja:2"):
        render_markup(derivation, "text", options)
    with pytest.raises(ModelError, match="tilte"):
        render_markup(derivation, "myst", options)
