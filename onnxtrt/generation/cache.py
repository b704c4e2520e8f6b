"""Letting one of transformers' caches stand for the keys and values that are in a decoder's buffers.

Its layers are swapped for placeholders. As soon as anything wants more of one than its length or a new order of rows,
or another cache needs the buffers, the contents are copied out and it is an ordinary cache again.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from onnxtrt.generation.decoder import Decoder, Layers


def self_attention(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def contents(cache: Any) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers if layer.get_seq_length()]


class Residence:
    """One cache's stay in the buffers. It gets its contents back in the type and on the device of `like`."""

    def __init__(self, cache: Any, decoder: Decoder, like: torch.Tensor) -> None:
        self._cache, self.decoder, self._like = weakref.ref(cache), decoder, like
        inner, count = self_attention(cache), len(decoder.sizes.past.places) // 2
        self._own = [*inner.layers, *(DynamicLayer() for _ in range(count - len(inner.layers)))]
        for layer in self._own:
            vars(layer).update(keys=None, values=None, is_initialized=False)
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = 0
        self._list = inner.layers
        self._list[:] = [ResidentLayer(self, layer, is_first=not index) for index, layer in enumerate(self._own)]
        self.is_current = True

    def holds(self, cache: Any) -> bool:
        return self.is_current and cache is not None and self._cache() is cache

    def end(self) -> None:
        with self.decoder.in_use():
            if not self.is_current:
                return
            if (cache := self._cache()) is not None:
                self._copy_out(cache)
            self.is_current = False  # only now, since another thread may ask for the length at any time
            self._list[:] = self._own

    def _copy_out(self, cache: Any) -> None:
        past, cross = self.decoder.layers()
        for layer, pair in zip(self._own, past, strict=False):
            layer.update(*(tensor.to(self._like) for tensor in pair))  # which copies
        for index, pair in enumerate(cross if cross and not cache.cross_attention_cache.get_seq_length() else ()):
            cache.cross_attention_cache.update(*(tensor.to(self._like) for tensor in pair), index)
            cache.is_updated[index] = True


@CacheLayerMixin.register
class ResidentLayer:
    __slots__ = ("_is_first", "_layer", "_residence")

    def __init__(self, residence: Residence, layer: Any, is_first: bool) -> None:
        for name, value in {"_residence": residence, "_layer": layer, "_is_first": is_first}.items():
            object.__setattr__(self, name, value)

    def get_seq_length(self) -> int:
        length = self._residence.decoder.length  # read first: once the stay has ended, it is another cache's
        return length if self._residence.is_current else self._layer.get_seq_length()

    def reorder_cache(self, order: torch.Tensor) -> None:
        """A cache asks each of its layers in turn, and the first does the work for all."""
        decoder = self._residence.decoder
        with decoder.in_use():
            if not self._residence.is_current or len(order) != decoder.rows:
                self._plain().reorder_cache(order)
            elif self._is_first:
                decoder.reorder(order)

    def __getattr__(self, name: str) -> Any:
        is_about_kind = isinstance(getattr(type(self._layer), name, None), bool)
        return getattr(self._layer if is_about_kind or not hasattr(self._layer, name) else self._plain(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._plain(), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _same, (self._plain(),)

    def _plain(self) -> Any:
        self._residence.end()
        return self._layer


def _same(layer: Any) -> Any:
    return layer
