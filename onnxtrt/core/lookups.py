"""What export, surgery and the runtime agree on about indices that are outside their tables."""

import math

# The key in a node's metadata which says that its indices do not count from the end, as they otherwise do in ONNX.
NO_NEGATIVE_INDICES = "onnxtrt.no_negative_indices"
# In the name of each tensor that counts the indices outside a table.
OUTSIDE = "~outside_table"
# How the name starts of a lookup that stands for one of the model's own checks, and leaves its table if that fails.
CHECK = "check_of_the_model"

_MARKS = dict.fromkeys(("float16", "bfloat16", "float32", "float64"), math.nan) | dict.fromkeys(
    ("int32", "int64"), -(2**31 - 1)
)


def mark_for(dtype: str) -> float | None:
    """The value that fills a result of this type to show a bad index. None if the type has no value to spare."""
    return _MARKS.get(dtype)
