"""The modules that are converted: a model's own `forward`, around a cache that is made of plain tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.generation.cache import contents
from onnxtrt.generation.calls import Dialect, Request
from onnxtrt.generation.sizes import Sizes, part_names


class _Wrapper(torch.nn.Module):
    """Has a copy of the model, on the same weights, whose attention is plain arithmetic with no branch on a size."""

    def __init__(self, model: Any, sizes: Sizes) -> None:
        super().__init__()
        self.model: Any = copy_model(model, None, share_weights=True)
        self.sizes, self.dialect, self.training = sizes, Dialect(model), False
        for module in self.model.modules():
            if hasattr(config := getattr(module, "config", ()), "_attn_implementation"):
                config._attn_implementation = "eager"


class Step(_Wrapper):
    """Puts `tokens` at `offset` in the `past`. Gives the last one's logits, and the new keys and values.

    Those are zero for a hidden token, which may have nothing to attend to.
    """

    def forward(
        self,
        tokens: torch.Tensor,
        offset: torch.Tensor,
        mask: torch.Tensor,
        past: Sequence[torch.Tensor],
        positions: torch.Tensor | None = None,
        cross: Sequence[torch.Tensor] = (),
        source_mask: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        sizes, dtype = self.sizes, self.model.dtype
        window = _Window(offset[0], tokens.shape[1], mask)
        layers = [_StepLayer(window, *pair) for pair in sizes.past.split(past)]
        cache, encoded = _cache_of(layers), None
        if cross:
            cache = EncoderDecoderCache(
                cache, _cache_of([_FilledLayer(*pair, dtype) for pair in sizes.cross.split(cross)])
            )
            encoded = tokens.new_zeros(
                tokens.shape[0], sizes.source, sizes.width, dtype=dtype
            )  # only its shape is read
        source_mask = None if source_mask is None else source_mask.long()
        request = Request(tokens, mask.long(), positions, cache, 1, encoded, source_mask)
        logits = self.model.forward(**self.dialect.arguments(request), **self.dialect.last_logits_only).logits[:, -1]
        new = [stack.to(sizes.cache_dtype) for stack in sizes.past.join([layer.new for layer in layers])]
        return {"logits": torch.where(window.shown[:, -1:], logits, 0), "new": new}


class Projection(_Wrapper):
    """The keys and values of an encoder's result. The rest of the decoder is traced too, but leads to no output."""

    def forward(self, encoded: torch.Tensor) -> list[torch.Tensor]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        tokens = encoded.new_zeros(encoded.shape[0], 1, dtype=torch.int64)
        self.model.forward(**self.dialect.arguments(Request(tokens, None, None, cache, 1, encoded)))
        return self.sizes.cross.join(contents(cache.cross_attention_cache))


def graph_modules(model: Any, sizes: Sizes, name: str) -> dict[str, Any]:
    return {part: kind(model, sizes) for part, kind in zip(part_names(name, sizes), (Step, Projection), strict=False)}


class _Window:
    """Where the new tokens go. `shown` has their part of the mask, and `source` the token for each place."""

    def __init__(self, offset: torch.Tensor, count: int, mask: torch.Tensor) -> None:
        self.offset, self.capacity = offset, mask.shape[1]
        places = torch.arange(count, device=mask.device) + offset
        self.shown = mask.index_select(1, places.clamp(0, self.capacity - 1))
        distance = torch.arange(self.capacity, device=mask.device) - offset
        self.source = distance.clamp(0, count - 1)
        self.is_new = (self.source == distance)[:, None]


class _StepLayer(DynamicLayer):
    """Looks to the model like a layer of a static cache, whose length is a tensor."""

    is_compileable = True

    def __init__(self, window: _Window, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()
        self._window, self._past, self.is_initialized = window, (keys, values), True

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        window = self._window
        keys, values = (torch.where(window.shown[:, None, :, None], new, 0) for new in (key_states, value_states))
        self.new = keys, values
        self.keys, self.values = (
            torch.where(window.is_new, new.index_select(2, window.source), old.to(new.dtype))
            for new, old in zip(self.new, self._past, strict=True)
        )
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._window.offset

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self._window.capacity, 0

    def get_max_length(self) -> int:
        return self._window.capacity


class _FilledLayer(DynamicLayer):
    def __init__(self, keys: torch.Tensor, values: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys.to(dtype), values.to(dtype), True

    def get_seq_length(self) -> int:
        assert self.keys is not None
        return self.keys.shape[2]


def _cache_of(layers: Sequence[Any]) -> Any:
    cache = DynamicCache()
    cache.layers, cache.layer_class_to_replicate = list(layers), None
    return cache
