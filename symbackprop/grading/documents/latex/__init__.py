"""Lexing and parsing the LaTeX of a display. Nothing here depends on the model."""
