"""Tracing recurrent layers and packed sequences without unrolling them, so that their lengths can change."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from onnxtrt.fx.fakes import is_fake
from onnxtrt.fx.patches import wrap_method
from onnxtrt.symbolic.recurrent import KINDS, recurrent, run_padded
from onnxtrt.symbolic.toolkit import known, spread


@dataclasses.dataclass(frozen=True)
class _Packing:
    """`inside[time, row]` says which elements the sequences have."""

    lengths: Tensor
    inside: Tensor


class RecurrentCalls(TorchFunctionMode):
    """Works on the padded form of each packed sequence, whose sizes do not depend on data.

    The packed data is computed too, but drops out of the graph unless the model reads it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._packings = WeakIdKeyDictionary()  # by batch_sizes
        self._padded = WeakIdKeyDictionary()  # by data, with the version that it had
        handlers: dict[str, Callable[..., Any]] = {kind: functools.partial(self._layer, kind) for kind in KINDS}
        handlers |= {"_pack_padded_sequence": self._pack, "_pad_packed_sequence": self._unpack}
        self._handlers: dict[Any, Callable[..., Any]] = {Tensor.__getitem__: self._batch_size}
        for name, handler in handlers.items():
            packet = getattr(torch.ops.aten, name)
            overloads = [getattr(packet, overload) for overload in packet.overloads()]
            self._handlers |= dict.fromkeys([getattr(torch, name), packet, *overloads], handler)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        name, check = "check_forward_args", self._check_unless_packed
        with wrap_method(torch.nn.RNNBase, name, check), wrap_method(torch.nn.LSTM, name, check), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func) if args and is_fake(args[0]) and not kwargs else None
        result = handler(*args) if handler else NotImplemented
        return func(*args, **(kwargs or {})) if result is NotImplemented else result

    def _check_unless_packed(self, check: Any, layer: Any, x: Tensor, state: Any, batch_sizes: Tensor | None) -> None:
        """The layers' own check turns a packed sequence's batch size into a fixed number."""
        if batch_sizes is None or batch_sizes not in self._packings:
            check(layer, x, state, batch_sizes)

    def _batch_size(self, tensor: Tensor, index: Any) -> Any:
        if type(index) is int and index == 0 and tensor in self._packings:
            return self._packings[tensor].lengths.shape[0]
        return NotImplemented

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        packing = _Packing(lengths, torch.arange(x.shape[0])[:, None] < lengths)
        longest: Any = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= x.shape[0])
        batch_sizes = packing.inside.sum(1).narrow(0, 0, longest)
        self._packings[batch_sizes] = packing
        return self._packed(x, packing), batch_sizes

    def _unpack(self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, total: Any) -> Any:
        if batch_sizes not in self._packings:
            return NotImplemented
        packing = self._packings[batch_sizes]
        x = self._unpacked(data, packing)
        x = x.masked_fill(~packing.inside.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), fill)
        if not known(total <= x.shape[0]):
            x = torch.cat([x, x.new_full([torch.sym_max(total - x.shape[0], 0), *x.shape[1:]], fill)])
        x = x.index_select(0, torch.arange(total))
        return x.transpose(0, 1) if batch_first else x, packing.lengths.clone()

    def _layer(self, kind: str, x: Tensor, *rest: Any) -> Any:
        if isinstance(rest[2], bool):
            return run_padded(kind, x, *rest)
        batch_sizes, state, weights, biased, layers, dropout, training, both_ways = rest
        if batch_sizes not in self._packings or (training and dropout):
            return NotImplemented
        packing = self._packings[batch_sizes]
        x = self._unpacked(x, packing)
        output, *last = recurrent(kind, x, packing.lengths, spread(state, 1), list(weights), biased, layers, both_ways)
        return self._packed(output, packing), *last

    def _packed(self, x: Tensor, packing: _Packing) -> Tensor:
        data = x[packing.inside]
        self._padded[data] = x.clone(), data._version
        return data

    def _unpacked(self, data: Tensor, packing: _Packing) -> Tensor:
        """What lies outside the sequences is arbitrary."""
        padded, version = self._padded.get(data, (None, None))
        if version == data._version:
            return padded
        places = packing.inside.flatten().cumsum(0) - 1
        return data.index_select(0, places).unflatten(0, packing.inside.shape)
