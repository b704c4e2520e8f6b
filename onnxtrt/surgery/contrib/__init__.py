"""ONNX Runtime's fused operators and the ai.onnx.ml domain, in standard operators."""

from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = ()
