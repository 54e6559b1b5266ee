"""Algebraic rewrites that shorten gradients into the forms that textbooks print."""
