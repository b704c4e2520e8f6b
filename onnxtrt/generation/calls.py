"""Reading a call of a model's `forward` as a request for the logits of some new tokens."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, cast

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from onnxtrt.generation.cache import ResidentLayer, self_attention

CACHE_NAMES = ("cache", "past_key_values")
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, ResidentLayer)
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")
_IGNORES_SOURCE_MASK = ("whisper",)


class Unserved(Exception):
    """The call has to run in PyTorch. The message completes "because"."""


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """`keep` is how many of the tokens' logits are wanted. `encoded` is an encoder's result, if the model has one."""

    tokens: torch.Tensor
    mask: torch.Tensor | None
    positions: torch.Tensor | None
    cache: Any
    keep: int
    encoded: torch.Tensor | None = None
    source_mask: torch.Tensor | None = None

    @property
    def past(self) -> int:
        return 0 if self.cache is None else self.cache.get_seq_length()


class Dialect:
    """What one model, in one release of transformers, calls its arguments."""

    def __init__(self, model: Any) -> None:
        declared = inspect.signature(model.forward).parameters
        self._positional = list(declared)
        self.has_encoder = bool(model.config.is_encoder_decoder)
        prefix = "decoder_" if self.has_encoder else ""
        self.tokens, self.mask, self.positions = (prefix + x for x in ("input_ids", "attention_mask", "position_ids"))
        self.cache = next((name for name in CACHE_NAMES if name in declared), CACHE_NAMES[-1])
        self.last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in declared else {}

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        pairs = (*zip(self._positional, args, strict=False), *kwargs.items())
        return {self.cache if name in CACHE_NAMES else name: value for name, value in pairs if value is not None}

    def is_decoding(self, named: Mapping[str, Any]) -> bool:
        """Whether the call has a cache, or asks an encoder-decoder for a first token, as Whisper's language does."""
        is_first = self.has_encoder and self.tokens in named and named[self.tokens].shape[-1] == 1
        return self.cache in named or (is_first and named.get("use_cache") is False and "labels" not in named)

    def request(self, model: Any, named: Mapping[str, Any]) -> Request:
        """Runs the encoder, if the call has not brought its result. Raises Unserved."""
        rest, config = dict(named), model.config
        tokens, mask, positions, cache = (
            rest.pop(x, None) for x in (self.tokens, self.mask, self.positions, self.cache)
        )
        keep = rest.pop("logits_to_keep", 0)
        rest.pop("custom_generate", None)  # Whisper passes the arguments of `generate` on
        for name in _EXTRA_OUTPUTS:
            if rest.pop(name, getattr(config, name, False)):
                raise Unserved(f"the call asks for {name.removeprefix('output_')}")
        if not rest.pop("return_dict", config.return_dict) or rest.pop("use_cache", True) != (cache is not None):
            raise Unserved("the call sets return_dict or use_cache to an unusual value")
        names = ("encoder_outputs", model.main_input_name, "attention_mask") if self.has_encoder else ("",) * 3
        encoded, source, source_mask = (rest.pop(name, None) for name in names)
        if rest or tokens is None or not isinstance(keep, int):
            raise Unserved(f"the call has {', '.join(rest) or 'no token ids, or a list of logits to keep'}")
        _check_cache(cache, self.has_encoder)
        if self.has_encoder and encoded is None:
            masks = {} if source_mask is None else {"attention_mask": source_mask}
            encoded = model.get_encoder()(**{model.main_input_name: source}, **masks, return_dict=True)
        source_mask = None if config.model_type in _IGNORES_SOURCE_MASK else source_mask
        keep = min(keep or tokens.shape[-1], tokens.shape[-1])
        request = Request(tokens, mask, positions, cache, keep, encoded and encoded[0], source_mask)
        _check_shapes(request)
        return request

    def arguments(self, request: Request) -> dict[str, Any]:
        """The inverse of `request`, apart from `keep`."""
        named: dict[str, Any] = {
            self.tokens: request.tokens,
            self.mask: request.mask,
            self.positions: request.positions,
        }
        if request.encoded is not None:
            named |= {
                "encoder_outputs": BaseModelOutput(cast(Any, request.encoded)),
                "attention_mask": request.source_mask,
            }
        named |= {self.cache: request.cache, "use_cache": request.cache is not None, "return_dict": True}
        return {name: value for name, value in named.items() if value is not None}

    def result(self, request: Request, logits: torch.Tensor) -> Any:
        fields = {"logits": logits, self.cache: request.cache}
        if self.has_encoder:
            return Seq2SeqLMOutput(**fields, encoder_last_hidden_state=request.encoded)
        return CausalLMOutputWithPast(**fields)


def _check_cache(cache: Any, has_encoder: bool) -> None:
    if cache is None:
        return
    inner = self_attention(cache)
    if type(cache) is not (EncoderDecoderCache if has_encoder else DynamicCache) or type(inner) is not DynamicCache:
        raise Unserved(f"its cache is a {type(inner).__name__}")
    if other := next((layer for layer in inner.layers if type(layer) not in _PLAIN_LAYERS), None):
        raise Unserved(f"its cache has a {type(other).__name__}")
    if inner.offloading:
        raise Unserved("its cache is offloaded")


def _check_shapes(request: Request) -> None:
    if request.tokens.dim() != 2 or not request.tokens.numel():
        raise Unserved("its token ids are not a matrix")
    rows, count = request.tokens.shape
    wanted: dict[str, list[tuple[int, ...]]] = {
        "mask": [(rows, request.past + count)],
        "positions": [(rows, count), (1, count)],
    }
    if request.encoded is not None:
        wanted |= {"source_mask": [(rows, request.encoded.shape[1])], "encoded": [(rows, *request.encoded.shape[1:])]}
    for name, shapes in wanted.items():
        if (value := getattr(request, name)) is not None and getattr(value, "shape", None) not in shapes:
            raise Unserved(f"its {name.replace('_', ' ')} is not a tensor of shape {list(shapes[0])}")
