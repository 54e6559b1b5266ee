"""Timings of the exported code and of the derivation. Run `python -m benchmarks --help`."""
