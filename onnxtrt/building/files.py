"""The files through which networks reach the worker processes."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Network, all_nodes, locate_weight, raw_bytes
from onnxtrt.core.per_array import PerArray
from onnxtrt.errors import ConversionError

_ALIGNMENT = 256
_QUANTISERS = ("DequantizeLinear", "QuantizeLinear")


class BuildFolder:
    """A temporary folder in which related networks share one file of weights, so that each is written once."""

    def __init__(self) -> None:
        with writing_files():
            self._temporary = tempfile.TemporaryDirectory(prefix="onnxtrt-", ignore_cleanup_errors=True)
        self.path = Path(self._temporary.name)
        self._offsets = PerArray(self._append)
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def remove(self) -> None:
        self._temporary.cleanup()

    def write_weights(self, network: Network) -> None:
        """Optional, ahead of `holding`."""
        with self._lock, writing_files():
            for array in network.weights.values():
                self._offsets[array]

    @contextlib.contextmanager
    def holding(self, network: Network, blank: bool = False) -> Iterator[Path]:
        """The network's file. It is removed afterwards, with all files that differ from it only in their suffix.

        With `blank`, its float weights are all zeros, which need not be written. The parser reads scales, so they stay.
        """
        model, path = network.copy().model, self.path / f"{next(self._numbers)}.onnx"
        zeros = path.with_suffix(".zeros")
        scales = {node.input[1] for node in all_nodes(network.nodes) if node.op_type in _QUANTISERS}
        end = 0  # the parser knows weights by their address, so no two may share their zeros
        with self._lock, writing_files():
            for tensor in model.graph.initializer:
                if (array := network.weights.get(tensor.name)) is None:
                    continue
                if blank and is_float(array.dtype) and tensor.name not in scales:
                    locate_weight(tensor, location=zeros.name, offset=end, length=array.nbytes)
                    end += array.nbytes + -array.nbytes % _ALIGNMENT
                else:
                    locate_weight(tensor, location="weights", offset=self._offsets[array], length=array.nbytes)
            if blank:
                with zeros.open("wb") as file:
                    file.truncate(end)
            path.write_bytes(model.SerializeToString())
        try:
            yield path
        finally:
            for made in self.path.glob(f"{path.stem}.*"):
                with contextlib.suppress(PermissionError):  # Windows removes no file that a worker has open
                    made.unlink()

    def _append(self, array: np.ndarray) -> int:
        with open(self.path / "weights", "ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(raw_bytes(array))
        return offset


@contextlib.contextmanager
def writing_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConversionError(
            f"cannot write the builder's files in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}. "
            "Free some space there, or point TMPDIR at another folder."
        ) from error
