"""Translates a PyTorch module into the text of a model. No other package imports PyTorch."""
