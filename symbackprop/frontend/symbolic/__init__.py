"""The SymPy front end: it translates expression trees, and never parses or evaluates a string."""
