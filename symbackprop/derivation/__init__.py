"""The steps of a derivation, with their reasons and their matrix forms."""
