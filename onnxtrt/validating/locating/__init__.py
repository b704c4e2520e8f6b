"""Finding the nodes at which a graph or an engine goes wrong."""
