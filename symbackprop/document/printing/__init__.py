"""Prints expressions as LaTeX and as Unicode, wrapped to a line width."""
