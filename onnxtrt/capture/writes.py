"""Noticing that a tensor has changed, however it was written, without reading it in each call.

A tensor's version counter misses writes through `.data` and NumPy. So its memory is marked copy-on-write with no
other owner: nothing is ever copied, but PyTorch clears the mark when it hands out a pointer that can write. Testing
the mark does not wait for the GPU. Only when it is gone are the values read, since some operators clear it to read.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

_CHUNK = 1 << 20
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
        self._digests: tuple[Any, ...] = tuple(item.digest for item in self._watched)

    def digest(self) -> tuple[Any, ...]:
        """Equal for equal values. It is the same object for as long as nothing may have been written."""
        if stale := [item for item in self._watched if not item.is_current()]:
            for item in stale:
                item.read()
            self._digests = tuple(item.digest for item in self._watched)
        return self._digests


class _Watched:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.read()

    def is_current(self) -> bool:
        alias = self._alias
        if alias is None:
            return False
        return _is_marked(alias) and self._memory.markings == self._markings and self._tensor.is_set_to(alias)

    def read(self) -> None:
        tensor = self._tensor.detach()
        is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized
        self.digest = tensor.shape, tensor.dtype, tensor.device, _checksum(tensor)
        self._alias: torch.Tensor | None = None
        # Memory that NumPy or another process can reach cannot be marked, and is read in every call.
        if is_dense and (storage := tensor.untyped_storage()).resizable():
            with _lock, contextlib.suppress(RuntimeError):
                self._memory = _memories.setdefault(storage, _Memory())
                if not _is_marked(tensor):
                    torch._lazy_clone(tensor)
                    self._memory.markings += 1
                self._alias, self._markings = tensor, self._memory.markings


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
