"""A derivation as a document: its notation, its outline and its formats."""

from symbackprop.document.formats import render_page
from symbackprop.document.outline import build_model_outline

__all__ = ["build_model_outline", "render_page"]
