"""Saving the few nodes that go wrong, with the data that shows it, for a bug report."""

from __future__ import annotations

import zipfile
from pathlib import Path

import numpy as np

from onnxtrt.core.files import PathLike, atomic_open
from onnxtrt.core.network import Feed
from onnxtrt.errors import InputError
from onnxtrt.validating.locating.bisection import Located


def save_reproducer(folder: PathLike, located: Located) -> Path:
    """Write `model.onnx`, its `inputs.npz`, and in `expected.npz` what it ought to give. Returns the model's path."""
    target = Path(folder)
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {target}: {error.strerror}. Choose another.") from error
    _save_arrays(target / "inputs.npz", located.piece.feed)
    _save_arrays(target / "expected.npz", located.piece.want)
    model = located.piece.network.copy()
    for output in model.model.graph.output:  # onnx's checker wants a rank, and the sizes may be what is wrong
        shape = output.type.tensor_type.shape
        shape.SetInParent()
        for _ in range(np.ndim(located.piece.want[output.name])):
            shape.dim.add()
    model.save(target / "model.onnx")
    return target / "model.onnx"


def _save_arrays(path: Path, arrays: Feed) -> None:
    """As `numpy.savez`, which cannot take every name as a keyword. Types that NumPy lacks become float32."""
    with atomic_open(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            array = array.astype(str if array.dtype == object else array.dtype if array.dtype.isbuiltin == 1 else "f4")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
