import re

project = "symbackprop"
extensions = ["myst_parser", "sphinx.ext.autodoc", "symbackprop.sphinxext"]
exclude_patterns = ["_build"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"

html_show_copyright = False
html_theme_options = {
    "description": "Checked derivations and their code",
    "page_width": "1120px",
    "sidebar_width": "260px",
}


def convert_github_markdown(app, docname, source):
    """Convert `source[0]`, a page that is written to read correctly on GitHub, to MyST."""
    text = re.sub(r"(?s)<!-- github -->.*?<!-- /github -->", "", source[0])
    text = re.sub(r"(?s)<!-- sphinx\n(.*?)-->", r"\1", text)
    source[0] = re.sub(r"(?<!`)\$(`[^`\n]+`)\$", r"{math}\1", text)


def setup(app):
    """Register the conversion with `app`."""
    app.connect("source-read", convert_github_markdown)
