"""The evidence on which a difference can be put down to rounding."""
