"""Element types that TensorRT lacks, and the operators on them."""

from onnxtrt.surgery.datatypes.doubles import double_to_float
from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = (double_to_float,)
