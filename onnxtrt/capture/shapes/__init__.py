"""Which input sizes a trace holds for."""
