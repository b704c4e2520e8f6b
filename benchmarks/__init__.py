"""Benchmarks against the other ways to run a PyTorch model. They need a GPU."""
