"""Parses claims that are written in the model language."""
