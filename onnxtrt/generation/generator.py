"""Sending a model's `generate`, and those calls of its `forward` that decode, to a decoder."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.hosting.switch import CHANGED, CallCounter, needs_gradients, replace_method
from onnxtrt.capture.hosting.watching import Watch
from onnxtrt.errors import InputError
from onnxtrt.generation import loop
from onnxtrt.generation.cache import Residence, contents, self_attention
from onnxtrt.generation.calls import Dialect, Request, Unserved
from onnxtrt.generation.decoder import Decoder

Teacher = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]

_MOST_LOGITS = 16  # each takes a step of its own, so PyTorch is faster for more


class Engines:
    """A decoder and the cache that is in it. Several copies of a model can share them."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.residence: Residence | None = None

    def holds(self, cache: Any) -> bool:
        return self.residence is not None and self.residence.holds(cache)

    def vacate(self) -> None:
        if self.residence is not None:
            self.residence.end()
        self.residence = None


class Generator:
    """`has_switch` says that the model's other calls are counted elsewhere.

    A `teacher` gets the number of earlier tokens, the new ones and their last logits, and gives the logits to use.
    """

    def __init__(
        self,
        model: Any,
        engines: Engines,
        name: str,
        counter: CallCounter,
        has_switch: bool,
        teacher: Teacher | None = None,
    ) -> None:
        self._model, self._engines, self._name, self._counter = model, engines, name, counter
        self._decoder, self._dialect, self._teacher = engines.decoder, Dialect(model), teacher
        self._in_torch = model.forward.__wrapped__ if has_switch and "forward" in vars(model) else model.forward
        self._other_calls = model.forward if has_switch else None
        replace_method(model, "forward", self._forward)
        self._original_generate = replace_method(model, "generate", self._generate)
        self.watch = Watch(self._watched)

    def use(self, engines: Engines) -> None:
        self._engines.vacate()
        self._engines, self._decoder = engines, engines.decoder

    def _watched(self) -> torch.nn.Module:
        """A view that has the model's own tables of weights and submodules, but not the settings for `generate`."""
        view = object.__new__(type(self._model))
        vars(view).update({name: x for name, x in vars(self._model).items() if name != "generation_config"})
        return view

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        kwargs = loop.without_static_cache(model, args, kwargs)
        if loop.can_decode(model, args, kwargs) and not slots.hooks_of([model]):
            kwargs["custom_generate"] = self._decode
        with self._decoder.in_use():  # throughout, or another call could take the buffers while beams are reordered
            try:
                return self._original_generate(*args, **kwargs)
            finally:
                self._engines.vacate()  # a cache that the caller has kept becomes an ordinary one

    def _decode(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        given = input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs
        with self._decoder.in_use():
            return loop.decode(self._step, self._dialect.cache, model, *given)

    def _step(self, cache: Any, tokens: torch.Tensor, ended: torch.Tensor) -> torch.Tensor | None:
        decoder, past = self._decoder, self._decoder.length
        if not self._engines.holds(cache) or past >= decoder.sizes.capacities[-1]:
            return None
        if (logits := decoder.step_unless(ended, tokens)) is None:
            return None
        self._counter.in_engine()
        return self._teacher(past, tokens, logits) if self._teacher else logits

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        named = self._dialect.named(args, kwargs)
        if not self._dialect.is_decoding(named):
            if self._other_calls:
                return self._other_calls(*args, **kwargs)
            self._counter.in_torch(self._name, "it was converted only for calls with a cache, as `generate` makes")
            return self._in_torch(*args, **kwargs)
        request, past = None, 0
        try:
            request = self._dialect.request(self._model, named)
            with self._decoder.in_use():
                past = request.past
                result = self._dialect.result(request, self._logits(request))
            self._counter.in_engine()
        except Unserved as error:
            self._counter.in_torch(self._name, str(error))
            with self._decoder.in_use():
                if self._engines.holds(named.get(self._dialect.cache)):
                    self._engines.vacate()
            result = self._in_torch(*args, **kwargs)
        if self._teacher and request:
            result.logits[:, -1] = self._teacher(past, request.tokens, result.logits[:, -1])
        return result

    def _logits(self, request: Request) -> torch.Tensor:
        if request.positions is None and self._decoder.sizes.counts_positions:
            places = torch.arange(request.past, request.past + request.tokens.shape[1], device=self._decoder.device)
            request = dataclasses.replace(request, positions=places[None])
        self._check(request)
        if not self._engines.holds(request.cache) or len(request.tokens) != self._decoder.rows:
            self._admit(request)
        logits = self._decoder.read(request.tokens, request.mask, request.positions, request.keep)
        return logits.to(request.tokens.device)

    def _check(self, request: Request) -> None:
        sizes, (rows, count) = self._decoder.sizes, request.tokens.shape
        if rows > sizes.batches[-1]:
            raise Unserved(f"the call has {rows} sequences, and it was converted for up to {sizes.batches[-1]}")
        if request.past + count > sizes.capacities[-1]:
            raise Unserved(f"the sequences are longer than the {sizes.capacities[-1]} tokens that it was converted for")
        if request.keep > _MOST_LOGITS:
            raise Unserved(f"the call asks for the logits of {request.keep} tokens")
        if (request.positions is not None) != sizes.takes_positions:
            raise Unserved(f"it was converted for calls with{'' if sizes.takes_positions else 'out'} position ids")
        if sizes.source and not sizes.takes_source_mask and request.source_mask is not None:
            raise Unserved("the encoder's result comes with a mask")
        if request.encoded is not None and not sizes.takes_source_mask and request.encoded.shape[1] != sizes.source:
            raise Unserved(f"it was converted for an encoder's result of length {sizes.source}")
        if needs_gradients(request.encoded):
            raise Unserved("it is called with gradients on")
        is_odd = ((request.tokens < 0) | (request.tokens >= sizes.vocabulary)).any()
        if is_odd if request.mask is None else is_odd | (request.mask[:, -request.keep :] == 0).any():
            raise Unserved("the prompts are padded on the right, or have an id that is not in the vocabulary")

    def _admit(self, request: Request) -> None:
        """Give the buffers to this request's cache."""
        decoder, cache, past = self._decoder, request.cache, request.past
        if not self.watch.holds():
            raise Unserved(CHANGED)
        self._engines.vacate()
        layers = contents(self_attention(cache)) if past else []
        if past and (2 * len(layers), len(layers[0][0])) != (len(decoder.sizes.past.places), len(request.tokens)):
            raise Unserved("its cache has other layers or rows than the call")
        try:
            decoder.start(len(request.tokens), request.encoded, request.source_mask)
        except InputError as error:
            raise Unserved(f"the encoder's result does not fit: {str(error).partition('. Convert')[0]}") from None
        if past:
            decoder.restore(layers, past)
        if cache is not None:
            like = torch.empty(0, dtype=self._model.dtype, device=request.tokens.device)
            self._engines.residence = Residence(cache, decoder, like)
