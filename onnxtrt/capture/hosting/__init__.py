"""Python that has to stay Python, around the submodules that are converted."""
