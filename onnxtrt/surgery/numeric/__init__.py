"""Transforms, linear algebra, recurrent cells and attention."""

from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = ()
