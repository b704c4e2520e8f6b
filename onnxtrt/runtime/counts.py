"""Trimming a detector's padded results, and computing by the original graph the calls that its engine cannot finish."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from collections.abc import Mapping

import torch

from onnxtrt.core.counts import trimmed
from onnxtrt.core.network import Network, cast_feed
from onnxtrt.core.program import Call
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.reference import open_reference
from onnxtrt.reference.runner import Reference


class Trimmer:
    """`outputs` are those of the graph with fixed sizes that was made from `original`."""

    def __init__(
        self, original: Network, calls: Mapping[str, Call], outputs: Mapping[str, torch.dtype], device: torch.device
    ) -> None:
        self._original, self._calls, self._device = original, calls, device
        self.outputs = {name: outputs[name] for name in original.output_names}
        self._added = [name for name in outputs if name not in self.outputs]
        self._lock = threading.Lock()

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], results: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Waits for the GPU once, to read the counts."""
        parts = [results[name] for name in self._added]
        values = iter((torch.cat(parts) if len(parts) > 1 else parts[0]).tolist())
        numbers = {name: list(itertools.islice(values, len(results[name]))) for name in self._added}
        if (found := trimmed(results, numbers)) is not None:
            return {name: tensor.contiguous() for name, tensor in found.items()}
        feed = cast_feed(self._original, {name: to_numpy(tensor) for name, tensor in inputs.items()})
        with self._lock:
            arrays = self._reference.run(feed)
        return {name: to_torch(arrays[name]).to(self._device, dtype) for name, dtype in self.outputs.items()}

    @functools.cached_property
    def _reference(self) -> Reference:
        warnings.warn(
            "onnxtrt: a call has more candidate boxes, or longer chains of overlaps, than the engine holds. Such calls "
            "are computed by the original graph, which is slow. Convert with one of them among `inputs`.",
            RuntimeWarning,
            stacklevel=2,
        )
        return open_reference(self._original, self._calls, device=str(self._device))
