"""Noticing that a tensor has changed, however it was written, without reading it in each call.

A tensor's version counter misses writes through `.data` and NumPy. So its memory is marked copy-on-write with no
other owner: nothing is ever copied, but PyTorch clears the mark when it hands out a pointer that can write. Testing
the mark does not wait for the GPU. Only when it is gone are the values read, since some operators clear it to read.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

_CHUNK = 1 << 20
_markings_of = operator.attrgetter("markings")
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


@dataclasses.dataclass
class _Memory:
    """`markings` counts how often the mark was set. One watcher's setting it must not hide a write from another."""

    markings: int = 0


_memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Contents:
    """Follows the values of some tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._watched = [_Watched(tensor) for tensor in tensors]
        self._gather()

    def digest(self) -> tuple[Any, ...]:
        """Equal for equal values. It is the same object for as long as nothing may have been written."""
        if (
            self._can_tell
            and all(map(_is_marked, self._aliases))
            and all(map(torch.Tensor.is_set_to, self._tensors, self._aliases))
            and list(map(_markings_of, self._memories)) == self._markings
        ):
            return self._digests
        for item in self._watched:
            if not item.is_current():
                item.read()
        self._gather()
        return self._digests

    def _gather(self) -> None:
        """Lays out what `is_current` tests in lists, so that a call can test it all without running Python."""
        watched = self._watched
        self._digests = tuple(item.digest for item in watched)
        self._can_tell = all(item.alias is not None for item in watched)
        self._tensors = [item.tensor for item in watched]
        self._aliases: list[Any] = [item.alias for item in watched]
        self._memories, self._markings = [item.memory for item in watched], [item.markings for item in watched]


class _Watched:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.memory, self.markings = tensor, _Memory(), 0
        self.read()

    def is_current(self) -> bool:
        alias = self.alias
        if alias is None:
            return False
        return _is_marked(alias) and self.memory.markings == self.markings and self.tensor.is_set_to(alias)

    def read(self) -> None:
        tensor = self.tensor.detach()
        is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized
        self.digest = tensor.shape, tensor.dtype, tensor.device, _checksum(tensor)
        self.alias: torch.Tensor | None = None
        # Memory that NumPy or another process can reach cannot be marked, and is read in every call.
        # Nor is empty memory marked: PyTorch 2.14 fails on marked memory that `resize_` has grown.
        if is_dense and tensor.numel() and (storage := tensor.untyped_storage()).resizable():
            with _lock, contextlib.suppress(RuntimeError):
                self.memory = _memories.setdefault(storage, _Memory())
                if not _is_marked(tensor):
                    torch._lazy_clone(tensor)
                    self.memory.markings += 1
                self.alias, self.markings = tensor, self.memory.markings


def _checksum(tensor: torch.Tensor) -> tuple[int, ...]:
    """Sums of the bits times random factors, modulo 2**64, computed on the tensor's own device."""
    if tensor.is_quantized or tensor.layout is not torch.strided:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_sparse_coo().coalesce()
    if tensor.is_sparse:
        return _checksum(tensor.indices()) + _checksum(tensor.values())
    if not tensor.numel():
        return ()
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    factors = _factors(tensor.device)
    return tuple(torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]).tolist())


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    return torch.randint(1 << 62, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu").to(device)
