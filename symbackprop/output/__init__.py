"""Writes generated files atomically, and never over a user's work."""
