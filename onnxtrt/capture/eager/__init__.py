"""Running a private copy of the model in eager PyTorch, and watching what it does."""
