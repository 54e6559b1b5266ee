"""Gives each claim, or each gradient of a user's function, a verdict and a diagnosis.

`claims` grades equations and `code` grades a function. Both compare the answer with the oracle of
`verify`, at points from `sampling`, and then search `errors` for the cause of a mismatch. A
diagnosis only describes a wrong answer, and never makes it right.
"""
