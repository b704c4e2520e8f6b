"""Scatters, gathers, selection and sorting."""

from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = ()
