"""Rewrites that make an engine faster."""

from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = ()
