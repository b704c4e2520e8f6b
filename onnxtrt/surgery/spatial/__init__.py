"""Pooling, resampling and convolution."""

from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = ()
