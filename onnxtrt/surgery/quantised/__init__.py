"""Quantised graphs as ONNX Runtime's tools write them."""

from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = ()
