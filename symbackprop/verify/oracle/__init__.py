"""Evaluates forward equations in 50 digits, and differentiates them numerically."""
