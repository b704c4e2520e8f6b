"""Every use of the private API of PyTorch's tracer, and every patch of PyTorch."""
