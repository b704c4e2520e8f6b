"""Running a graph as it is written, to learn what it ought to compute."""
