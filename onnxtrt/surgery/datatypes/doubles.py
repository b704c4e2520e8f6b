"""float64, which TensorRT does not have."""

import functools

import numpy as np

from onnxtrt.ir.graph import is_integer
from onnxtrt.ir.passes import Context, Kind, graph_pass
from onnxtrt.surgery.datatypes.retype import is_opaque, isolate, retype

_CARRIERS = {np.dtype(np.float64): np.dtype(np.float32)}
_FLOAT = np.finfo(np.float32)


@graph_pass(kind=Kind.ALWAYS, accuracy="rounding")
def double_to_float(context: Context) -> int:
    """Turns float64 into float32 everywhere, keeping infinities and reporting constants that do not fit.

    TensorRT does the same without a word, and turns infinities into the largest float. Foreign operators and calls
    that stay in PyTorch still get doubles, through Casts.
    """
    kept = isolate(context, _CARRIERS, is_opaque)
    for node in context.find("Cast"):
        ends = node.inputs[0], node.outputs[0]
        if any(map(is_integer, ends)) and any(end.dtype in _CARRIERS and end.name not in kept for end in ends):
            context.note(
                "Integers pass through float32, not float64: above 2^24, or next to a whole number, they can differ."
            )
    return retype(context, _CARRIERS, kept, functools.partial(_narrow, context))


def _narrow(context: Context, name: str, values: np.ndarray) -> np.ndarray:
    """What was finite stays finite and what was not zero stays so, as masks and epsilons rely on it."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = values.astype(np.float32)
    limits = (
        (np.isinf(narrow) & np.isfinite(values), _FLOAT.max, "large"),
        ((narrow == 0) & (values != 0), _FLOAT.smallest_normal, "small"),
    )
    for lost, limit, word in limits:
        if lost.any():
            narrow[lost] = np.copysign(limit, values[lost])
            context.note(
                f"'{name}' has {lost.sum()} value(s) too {word} for float32, such as {values[lost][0]:.3g}, "
                f"which became {narrow[lost][0]:.3g}."
            )
    return narrow
