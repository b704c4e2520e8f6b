"""Tracing a model into one functional program."""
