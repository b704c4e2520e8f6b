"""What every kind of segment implements: bind to the executor's buffers, then enqueue on a stream.

A new kind is a subclass of `SegmentRunner`, and a line in `executor.open_runner`.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.core.network import Network
from onnxtrt.core.tensors import declared_dtype

# Puts a bound segment's work on the CUDA stream with this handle, which is 0 where there is no GPU.
Enqueue = Callable[[int], None]


@dataclasses.dataclass(slots=True)
class Buffers:
    """A call's values by name. They are tensors, except for the sequences and strings of ONNX Runtime."""

    values: dict[str, Any]
    device: torch.device

    def allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype, on_host: bool = False) -> torch.Tensor:
        """The memory that the tensor of this name is to be written to."""
        buffer = self.values[name] = torch.empty(shape, dtype=dtype, device="cpu" if on_host else self.device)
        return buffer

    def store(self, name: str, result: torch.Tensor) -> None:
        """Copy a result out of memory that belongs to someone else."""
        self.allocate(name, result.shape, result.dtype).copy_(result)


class SegmentRunner(abc.ABC):
    """Runs one segment. Calls never overlap, and the buffers' device is the current one.

    `inputs` has the type in which each input is read. `sized_by_data` says that the sizes of some outputs are known
    only once the work has run, so that `enqueue` allocates them. An engine finds that out when it is first bound.
    """

    sized_by_data = True

    def __init__(self, network: Network) -> None:
        self.inputs = {value.name: declared_dtype(value) for value in network.inputs}
        self.outputs = network.output_names

    @abc.abstractmethod
    def bind(self, buffers: Buffers) -> Enqueue:
        """Take the inputs from `buffers`, in any type and on any device, and allocate the outputs there.

        The binding lasts until the next one. It never writes to an input.
        """

    def can_capture(self, values: Mapping[str, Any]) -> bool:
        """Whether a CUDA graph can repeat the work for inputs of these shapes. Not asked if `sized_by_data`."""
        return False

    def bind_for_capture(self, buffers: Buffers) -> Enqueue | None:
        """A binding that outlasts later ones and is ready to be captured, or None if this attempt failed.

        The inputs hold real data, are contiguous, have the types in `inputs`, and never move.
        """
        return None
