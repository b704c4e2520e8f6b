"""Kinds of number. NumPy does not count ml_dtypes' types, such as bfloat16, among its floats."""

import numpy as np


def is_float(dtype: np.dtype) -> bool:
    """Complex types count too."""
    return dtype.kind in "fc" or "float" in dtype.name
