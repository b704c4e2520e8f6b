"""The fragile private API of PyTorch, and every patch of PyTorch. Each use says why it is needed.

tests/fx/ has a test for each, and lists the few stable private names that other folders may use.
"""
