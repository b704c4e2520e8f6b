"""Element types that TensorRT lacks, and the operators on them."""

from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = ()
