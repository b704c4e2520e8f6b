"""Arguments in, results out: how a Python call maps to a graph's tensors, and how that is saved."""
