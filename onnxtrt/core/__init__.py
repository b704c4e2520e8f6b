"""The values that the stages exchange, and the small helpers that all of them use."""
