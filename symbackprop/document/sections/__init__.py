"""The sections of a document. Each sentence is written once, for all formats.

The structure of the derivation selects a sentence, which states only what that structure implies.
"""
