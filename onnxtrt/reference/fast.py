"""Choosing where the many runs of a conversion's graphs take place."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from onnxtrt.core.network import Network
from onnxtrt.core.program import Call
from onnxtrt.reference.runner import Reference

if TYPE_CHECKING:
    from onnxtrt.reference.on_gpu import Gpu

_gpu: contextvars.ContextVar[Gpu | None] = contextvars.ContextVar("gpu", default=None)


@contextlib.contextmanager
def references_on(device: str) -> Iterator[None]:
    """In this block and this thread, `open_fast_reference` uses the device, which keeps the weights meanwhile."""
    from onnxtrt.reference.on_gpu import Gpu  # it imports torch

    token = _gpu.set(gpu := Gpu(device))
    try:
        yield
    finally:
        _gpu.reset(token)
        gpu.weights.clear()


def reference_device() -> str | None:
    return gpu.device if (gpu := _gpu.get()) else None


def open_fast_reference(
    network: Network, calls: Mapping[str, Call] | None = None, outputs: Sequence[str] | None = None
) -> Reference:
    """For runs that measure or explain. Outside `references_on`, it is ONNX Runtime on the CPU."""
    if (gpu := _gpu.get()) is None:
        return Reference(network, calls, outputs)
    from onnxtrt.reference.on_gpu import KernelReference

    return KernelReference(network, calls, outputs, gpu)
