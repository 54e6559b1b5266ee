"""Verifies large models: reduced axes for the oracle, and a float64 test at the real sizes."""
