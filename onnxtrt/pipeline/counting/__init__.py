"""Counting the arithmetic of one call, wherever it runs: in graphs, in their bodies, and in PyTorch."""
