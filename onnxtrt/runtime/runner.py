"""What every kind of segment implements: bind to the executor's buffers, then enqueue on a stream.

A new kind is a subclass of `SegmentRunner`, and a line in `executor.open_runner`.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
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


Bind = Callable[[Buffers], Enqueue]


class SegmentRunner(abc.ABC):
    """Runs one segment. Calls never overlap, and the buffers' device is the current one.

    `inputs` has the type in which each input is read. `capturable` says that a CUDA graph can repeat the work: it never
    waits for the GPU, and no size depends on data. Each capture follows a plain run on the same shapes.
    The methods after `bind` matter only to a runner whose bindings have state, as an engine's contexts do.
    """

    capturable = False
    uses_cublas = False

    def __init__(self, network: Network) -> None:
        self.inputs = {value.name: declared_dtype(value) for value in network.inputs}
        self.outputs = network.output_names

    @abc.abstractmethod
    def bind(self, buffers: Buffers) -> Enqueue:
        """Take the inputs from `buffers`, in any type and on any device, and allocate the outputs there.

        The binding lasts until the next one. It never writes to an input.
        """

    def compile(self) -> None:  # noqa: B027
        """Do the slow work that needs no data. This may be called in a background thread."""

    def warm_up(self) -> None:  # noqa: B027
        """Do the slow work that the calls so far have left. Later calls must be quick."""

    @property
    def used_fixed_profile(self) -> bool:
        """Whether the last binding had shapes that were singled out from a range, and so deserve a graph."""
        return False

    @property
    def ran_on_gpu(self) -> bool:
        """False if the last binding was to a stand-in, which no graph can capture."""
        return True

    def last_binding(self) -> Bind:
        """Binds with the state of the last binding, and keeps that alive."""
        return self.bind

    def retire_last_binding(self) -> None:  # noqa: B027
        """Leave the state of the last binding to a CUDA graph. No later call of `bind` touches it."""
