"""The machinery behind `onnxtrt.export`."""
