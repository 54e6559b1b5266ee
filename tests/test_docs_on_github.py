"""The docs read correctly on GitHub, which knows no directive or role of MyST."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("path", sorted(DOCS.rglob("*.md")), ids=lambda path: path.stem)
def test_myst_syntax_is_only_in_sphinx_comments(path):
    html = MarkdownIt().render(path.read_text("utf-8"))
    visible_html = re.sub(r"(?s)<!--.*?-->", "", html)
    assert not re.findall(r'class="language-\{.*|\{[\w:]+\}<code>.*', visible_html)
