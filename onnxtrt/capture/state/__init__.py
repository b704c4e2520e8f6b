"""What a model carries from one call to the next."""
