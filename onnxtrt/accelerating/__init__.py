"""Accelerating a whole job: its Python stays, and the largest modules that it calls become engines.

Only `onnxtrt.generation` knows a library. This package knows modules, their calls, and the job's result.
"""
