"""Array code without NumPy's tuning: for PyTorch, for JAX, and minimal code for any target."""
