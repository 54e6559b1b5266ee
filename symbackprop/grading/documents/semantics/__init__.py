"""Semantic analysis: from a syntax tree to IR in the model's names, for each interpretation."""
