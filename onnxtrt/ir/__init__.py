"""The graph that rewrites work on, and the machinery for writing one."""
