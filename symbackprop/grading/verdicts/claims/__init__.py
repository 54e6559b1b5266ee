"""Grades the equations of an answer. `check` is the entry point, and chooses the sizes.

`grader` visits each line with a `context`, which holds the `points` and the answer's `helpers`.
`comparison` decides whether a line holds, and `vacuity` whether that establishes anything.
`error_propagation` recognizes a valid step from a wrong line, and `diagnosis` explains the others.
"""
