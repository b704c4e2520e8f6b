"""Model repositories for Triton Inference Server: writing one, and the model that its Python backend runs."""
