"""Keeping Python's `if` and `assert` in one graph: each way through the model is traced, and the traces are merged."""
