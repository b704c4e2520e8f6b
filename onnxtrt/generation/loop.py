"""Greedy search and sampling, with a step of the decoder in place of transformers' work around each call."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput, GenerationMode
from transformers.generation.utils import GENERATION_MODES_MAPPING

Step = Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor | None]

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_FOR_OTHER_LOOPS = ("assistant_model", "custom_generate", "streamer", "synced_gpus", "tokenizer")
_STOOD_IN_FOR = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_BY_POSITION = 2  # the inputs and the configuration


def settings(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The generation configuration that these arguments of `generate` lead to."""
    config = copy.copy(model.generation_config)
    given = args[1] if len(args) > 1 else kwargs.get("generation_config")
    vars(config).update({name: x for name, x in (vars(given) if given else {}).items() if x is not None})
    vars(config).update({name: value for name, value in kwargs.items() if hasattr(config, name)})
    return config


def without_static_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A static cache changes no result. It is a request for `torch.compile`, whose place the engines take."""
    is_static = settings(model, args, kwargs).cache_implementation == "static"
    return kwargs | {"cache_implementation": "dynamic"} if is_static else kwargs


def can_decode(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether `decode` would do what transformers' loop does, for this model and these arguments of `generate`."""
    own = (getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name) for name in _STOOD_IN_FOR)
    is_plain = len(args) <= _BY_POSITION and all(kwargs.get(name) is None for name in _FOR_OTHER_LOOPS)
    return is_plain and all(own) and settings(model, args, kwargs).get_generation_mode() in _MODES


def decode(
    step: Step, cache_name: str, model: Any, ids: torch.Tensor, processor: Any, stop: Any, config: Any, kwargs: Any
) -> Any:
    """`step` takes a cache, its next tokens, and whether all sequences have ended. It gives the next logits, or None if
    they have ended or the model itself has to be called."""
    mode, cache = config.get_generation_mode(), kwargs.get(cache_name)
    if mode not in _MODES or cache is None or config.output_attentions or config.output_hidden_states:
        method = getattr(type(model), GENERATION_MODES_MAPPING[mode])
        return method(
            model, ids, logits_processor=processor, stopping_criteria=stop, generation_config=config, **kwargs
        )
    has_encoder, pads = model.config.is_encoder_decoder, any(hasattr(each, "eos_token_id") for each in stop)
    pad = config._pad_token_tensor.to(ids.device) if pads else None
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    finished, longest = torch.zeros(len(ids), dtype=torch.bool, device=ids.device), stop.max_length
    outputs = model._prefill(ids, config, kwargs, is_first_iteration=not config.is_assistant)
    logits, described = outputs.logits[:, -1], ids.shape[1]  # the tokens that the masks in `kwargs` cover
    while True:
        logits = logits.to(ids.device, torch.float32, copy=True)
        scores = processor(ids, logits) if processor else logits
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if config.do_sample else scores.argmax(-1)
        tokens = tokens if pad is None else torch.where(finished, pad, tokens)
        ids = torch.cat([ids, tokens[:, None]], 1)
        finished |= stop(ids, all_scores)
        ended, is_longest = finished.all(), ids.shape[1] == longest
        if (logits := None if is_longest and ended else step(cache, tokens, ended)) is None:
            if ended:
                break
            kwargs = model._update_model_kwargs_for_generation(outputs, kwargs, has_encoder, ids.shape[1] - described)
            outputs = model(
                **model.prepare_inputs_for_generation(ids, next_sequence_length=1, **kwargs), return_dict=True
            )
            logits, described = outputs.logits[:, -1], ids.shape[1]
    if not config.return_dict_in_generate:
        return ids
    result: Any = GenerateEncoderDecoderOutput if has_encoder else GenerateDecoderOnlyOutput
    return result(sequences=ids, scores=all_scores, logits=all_logits, **{cache_name: cache})
