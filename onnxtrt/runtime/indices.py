"""Raising an error for an index outside its table, in the calls where that needs no extra wait for the GPU."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import torch

from onnxtrt.core.lookups import CHECK, OUTSIDE, mark_for
from onnxtrt.core.network import Network, Origin, cast_feed
from onnxtrt.core.program import Call
from onnxtrt.core.tensors import dtype_name, to_numpy
from onnxtrt.errors import InputError
from onnxtrt.reference import open_reference
from onnxtrt.reference.runner import Reference


class IndexCheck:
    """For a graph that `guard_indices` has been through. `carried` names the outputs that are state."""

    def __init__(
        self, network: Network, calls: Mapping[str, Call], outputs: Mapping[str, torch.dtype], carried: Collection[str]
    ) -> None:
        self._network, self._calls = network, calls
        self._counts = {name: node for node in network.nodes for name in node.output if OUTSIDE in name}
        unmarked = {*carried, *network.input_names}
        marks = {name: mark_for(dtype_name(dtype)) for name, dtype in outputs.items() if name not in unmarked}
        self._marks = {name: mark for name, mark in marks.items() if mark is not None}
        # If no result can show a bad index, only an error can, and that is worth the wait.
        self.is_needed_on_cpu = bool(self._counts)
        self.is_needed_on_gpu = bool(self._counts) and not self._marks

    def __call__(self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor]) -> None:
        """Count the bad indices on the CPU, unless a result that is not filled with its mark shows that none exist."""
        for name, mark in self._marks.items():
            if outputs[name].numel():
                first = outputs[name].reshape(-1)[0].item()
                if first == first and first != mark:
                    return
        feed = cast_feed(self._network, {name: to_numpy(tensor) for name, tensor in inputs.items()})
        for name, count in self._reference.run(feed).items():
            if count:
                place = Origin.of(self._counts[name]).place
                if name.startswith(CHECK):
                    raise InputError(f"the input fails the model's own check{place}, so the original raises on it too.")
                raise InputError(
                    f"{'an index is' if count == 1 else f'{count} indices are'} outside the table of "
                    f"'{name.split('~')[0]}'{place}, so the original model fails on this input too. "
                    "Check the ids against the size of the table, and replace padding such as -100."
                )

    @functools.cached_property
    def _reference(self) -> Reference:
        return open_reference(self._network, self._calls, list(self._counts))
