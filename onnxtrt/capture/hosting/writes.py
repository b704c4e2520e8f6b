"""Noticing that a tensor has changed, without reading all of it in each call.

1. Its version counter shows the writes that do not go through `.data` or NumPy.
2. Its memory is marked copy-on-write with no other owner. Nothing is ever copied, but PyTorch clears the mark when it
   hands out a pointer that can write.
3. CUDA's foreach and fused kernels write through a read-only pointer, which leaves the mark. They update whole
   tensors, so some elements of each are compared. Only this test waits for the GPU.

After any of these signs the values are read, since an operator may clear the mark without changing them.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from onnxtrt.fx.memory import is_copy_on_write, is_dense, mark_copy_on_write

_CHUNK = 1 << 20
_SAMPLE_SIZE = 64
_SAMPLED_DEVICES = {"cuda"}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_markings_of, _version_of = operator.attrgetter("markings"), operator.attrgetter("_version")


@dataclasses.dataclass
class _Memory:
    """`markings` counts how often the mark was set. Setting it again must not hide a write from another detector."""

    markings: int = 0


_memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class WriteDetector:
    """Follows the values of some tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._watched = [_Watched(tensor) for tensor in tensors]
        self._read(self._watched)

    def digest(self) -> tuple[Any, ...]:
        """Equal for equal values. It is the same object for as long as nothing may have been written."""
        if not (
            self._can_tell
            and all(map(is_copy_on_write, self._aliases))
            and all(map(torch.Tensor.is_set_to, self._tensors, self._aliases))
            and list(map(_markings_of, self._memories)) == self._markings
            and list(map(_version_of, self._versioned)) == self._versions
        ):
            self._read(item for item in self._watched if not item.is_current())
        # A CUDA graph that is being captured would be invalidated by the wait.
        if self._samples and not _is_capturing() and not all(torch.cat(now).equal(old) for now, old in self._samples):
            self._read(item for item in self._watched if item.sample)
        return self._digests

    def _read(self, changed: Iterable[_Watched]) -> None:
        """Also lays out what `is_current` tests in lists, so that a call can test it all without running Python."""
        for item in changed:
            item.read()
        watched = self._watched
        self._digests = tuple(item.digest for item in watched)
        self._can_tell = all(item.alias is not None for item in watched)
        self._tensors = [item.tensor for item in watched]
        self._aliases: list[Any] = [item.alias for item in watched]
        self._memories, self._markings = [item.memory for item in watched], [item.markings for item in watched]
        self._versioned = [item.tensor for item in watched if item.version is not None]
        self._versions = [item.version for item in watched if item.version is not None]
        batches = collections.defaultdict(list)  # `cat` takes one kernel only for tensors of one type
        for view, values in (item.sample for item in watched if item.sample):
            batches[view.device, view.dtype].append((view, values))
        self._samples = [([view for view, _ in each], torch.cat([old for _, old in each])) for each in batches.values()]


class _Watched:
    """`sample` has a view of some of the tensor's elements, and the values that they had."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.memory, self.markings = tensor, _Memory(), 0

    def is_current(self) -> bool:
        alias = self.alias
        if alias is None or self.version != self._version():
            return False
        return is_copy_on_write(alias) and self.memory.markings == self.markings and self.tensor.is_set_to(alias)

    def read(self) -> None:
        tensor = self.tensor.detach()
        self.digest = tensor.shape, tensor.dtype, tensor.device, _checksum(tensor)
        self.version = self._version()
        self.alias: torch.Tensor | None = None
        self.sample: tuple[torch.Tensor, torch.Tensor] | None = None
        # Memory that NumPy or another process can reach cannot be marked, and is read in every call.
        # Nor is empty memory marked: PyTorch 2.14 fails on marked memory that `resize_` has grown.
        is_plain = type(tensor) is torch.Tensor and is_dense(tensor)
        if is_plain and tensor.numel() and (storage := tensor.untyped_storage()).resizable():
            with _lock, contextlib.suppress(RuntimeError):
                self.sample = _sample(tensor) if tensor.device.type in _SAMPLED_DEVICES else None
                self.memory = _memories.setdefault(storage, _Memory())
                if not is_copy_on_write(tensor):
                    mark_copy_on_write(tensor)
                    self.memory.markings += 1
                self.alias, self.markings = tensor, self.memory.markings

    def _version(self) -> int | None:
        return None if self.tensor.is_inference() else self.tensor._version


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _sample(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Evenly spaced bits of its memory. One element is not zero if any is, so that scaling pruned weights shows."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    words = tensor.as_strided((span,), (1,)).view(_INTEGERS.get(tensor.element_size(), torch.int64))
    step = len(words) // _SAMPLE_SIZE | 1  # an even one could keep to one column
    view = words[int(words.ne(0).view(torch.uint8).argmax()) % step :: step]
    return view, view.clone()


def _checksum(tensor: torch.Tensor) -> tuple[int, ...]:
    """Sums of the bits times random factors, modulo 2**64, computed on the tensor's own device."""
    if tensor.is_quantized or tensor.layout is not torch.strided:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_sparse_coo().coalesce()
    if tensor.is_sparse:
        return _checksum(tensor.indices()) + _checksum(tensor.values())
    if not tensor.numel():
        return ()
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    words = flat.view(_INTEGERS.get(flat.element_size(), torch.int32))
    factors = _factors(tensor.device)
    return tuple(torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]).tolist())


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    return torch.randint(1 << 62, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu").to(device)
