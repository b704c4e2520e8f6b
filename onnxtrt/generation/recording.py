"""Noting what a job asks of a model that generates, and what PyTorch answers."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch

from onnxtrt.capture.hosting.switch import replace_method
from onnxtrt.generation.cache import contents, self_attention
from onnxtrt.generation.calls import Dialect, Request, Unserved
from onnxtrt.generation.loop import without_static_cache


class Keys:
    """Tells the calls of a job apart, in the same way each time that it runs."""

    def __init__(self) -> None:
        self.starts = 0

    def __call__(self, past: int, tokens: torch.Tensor) -> Hashable:
        self.starts += not past
        return self.starts, past, tuple(tokens.flatten().tolist())


class Recording:
    """`prompt` is the first of the requests with the most tokens, and `text` has the tokens of all.

    `heads` has the (heads, head size) of the keys and values of each layer, and `cross_heads` those for the encoder.
    `logits` has PyTorch's for the last token of each call. `refusal` says why a call was of no use.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._dialect, self._keys = model, Dialect(model), Keys()
        self.prompt: Request | None = None
        self.text: list[torch.Tensor] = []
        self.batches = collections.Counter[int]()
        self.sources: set[int] = set()
        self.heads: list[tuple[int, int]] = []
        self.cross_heads: list[tuple[int, int]] = []
        self.logits: dict[Hashable, list[torch.Tensor]] = {}
        self.longest, self.token_count, self.refusal = 0, 0, ""
        generate = replace_method(model, "generate", lambda *a, **k: generate(*a, **without_static_cache(model, a, k)))

    @property
    def was_used(self) -> bool:
        return bool(self.logits or self.refusal)

    def note(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        """Before a call of the model. Returns what takes its result, or None if the call is not one of decoding."""
        if not self._dialect.is_decoding(named := self._dialect.named(args, kwargs)):
            return None
        try:
            request = self._dialect.request(self._model, named)
        except Unserved as error:
            self.refusal = str(error)
            return lambda result: None
        past = request.past
        return lambda result: self._keep(request, past, result.logits)

    def _keep(self, request: Request, past: int, logits: torch.Tensor) -> None:
        tokens = request.tokens
        self.logits.setdefault(self._keys(past, tokens), []).append(logits[:, -1].detach().to("cpu", copy=True))
        self.text.append(tokens[0].to("cpu", copy=True))
        self.batches[len(tokens)] += 1
        self.token_count += tokens.numel()
        self.longest = max(self.longest, past + tokens.shape[1])
        self.sources.update(() if request.encoded is None else [request.encoded.shape[1]])
        if request.cache is None:
            return
        if not past and (self.prompt is None or tokens.numel() > self.prompt.tokens.numel()):
            copies = {name: x.detach().clone() for name, x in vars(request).items() if isinstance(x, torch.Tensor)}
            self.prompt = dataclasses.replace(request, **copies, cache=None)  # type: ignore[arg-type]
            self.heads = _heads(self_attention(request.cache))
            self.cross_heads = [] if request.encoded is None else _heads(request.cache.cross_attention_cache)


def _heads(cache: Any) -> list[tuple[int, int]]:
    return [(tensor.shape[1], tensor.shape[-1]) for pair in contents(cache) for tensor in pair]
