"""The meaning of an equation, whichever notation it is written in.

`text` and `documents` resolve their notation to shaped values. This package enumerates the
interpretations, differentiates, resolves aliases, converts to index form, and lists shape repairs.
"""
