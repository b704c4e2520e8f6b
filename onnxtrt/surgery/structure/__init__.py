"""The form of the graph: opsets, functions, constants, sequences and control flow."""

from onnxtrt.surgery.passes import Pass

PASSES: tuple[Pass, ...] = ()
NORMALISE: tuple[Pass, ...] = ()
LAST_RESORT: tuple[Pass, ...] = ()
