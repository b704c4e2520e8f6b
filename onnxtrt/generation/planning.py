"""From a recorded job to the sizes to build for."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from onnxtrt.core.tensors import dtype_name, torch_dtype
from onnxtrt.generation.calls import Dialect, Request
from onnxtrt.generation.recording import Recording
from onnxtrt.generation.sizes import Sizes, Stacks
from onnxtrt.samples.ranges import FEWEST_TOKENS, rounded_up

_CAPACITIES = (256, 1024)  # a step attends to its whole cache, so short sequences get a small one
_SPARE_BYTES = 64 << 20  # the cache may outgrow the job until it takes this much, or as much as the weights
_CHUNK_TOKENS, _CHUNKS = 512, (32, 256)  # in all rows of a prompt's piece, and the least and most in one
_HALVES = {"fp16": "float16", "bf16": "bfloat16"}


def plan(model: Any, recording: Recording, precision: str | None) -> Sizes:
    prompt, logits = recording.prompt, next(iter(recording.logits.values()))[0]
    assert prompt is not None
    usual = recording.batches.most_common(1)[0][0]
    batches = sorted({1, rounded_up(usual), rounded_up(max(recording.batches))})
    cache_type = _HALVES.get(precision or "", dtype_name(model.dtype))
    per_token = sum(heads * size for heads, size in recording.heads) * torch_dtype(cache_type).itemsize * batches[-1]
    room = max(_SPARE_BYTES, sum(weight.nbytes for weight in model.parameters())) // per_token
    most = max([rounded_up(recording.longest), *(size for size in _CAPACITIES if size <= room)])
    most = min(most, max(_most_positions(model) or most, recording.longest))
    capacities = [*(size for size in _CAPACITIES if 2 * size <= most), most]
    takes_source_mask = prompt.encoded is not None and model.main_input_name == "input_ids"
    source = max(recording.sources, default=0)
    source = max(rounded_up(source), FEWEST_TOKENS) if takes_source_mask else source
    counts_positions = prompt.encoded is None and _counts_positions(model, prompt)
    decoder = model.get_decoder() if prompt.encoded is not None else model
    return Sizes(
        batches,
        capacities,
        chunk=min(max(_CHUNK_TOKENS // batches[-1], _CHUNKS[0]), _CHUNKS[1], max(capacities[0] // 2, 2)),
        vocabulary=len(decoder.get_input_embeddings().weight),
        logits=logits.shape[-1],
        logits_type=dtype_name(logits.dtype),
        cache_type=cache_type,
        takes_positions=counts_positions or prompt.positions is not None,
        counts_positions=counts_positions,
        past=Stacks.of(recording.heads, batches[-1] * most),
        cross=Stacks.of(recording.cross_heads, batches[-1] * source),
        source=source,
        width=0 if prompt.encoded is None else prompt.encoded.shape[-1],
        takes_source_mask=takes_source_mask,
    )


@torch.no_grad()
def _counts_positions(model: Any, prompt: Request) -> bool:
    """Some models skip the padding, or start at another number."""
    dialect, tokens = Dialect(model), prompt.tokens.new_tensor([[0, 1, 2]])
    if dialect.positions not in inspect.signature(model.forward).parameters:
        return False
    places = torch.arange(3, device=tokens.device)[None]
    calls = (Request(tokens, places.clamp(max=1), positions, None, 1) for positions in (None, places))
    return torch.equal(*(model(**dialect.arguments(call)).logits[:, -1] for call in calls))


def _most_positions(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
