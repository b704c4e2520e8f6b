"""Calls for validating a decoder, made from the job's own text. Made-up keys and values would mean nothing."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from onnxtrt.core.tolerances import TOLERANCES, is_close
from onnxtrt.generation.calls import Request
from onnxtrt.generation.graphs import Projection, Step
from onnxtrt.generation.recording import Recording
from onnxtrt.generation.sizes import Sizes

_REAL_PAST = 48  # tokens whose keys and values are computed; a longer past repeats them
_PADDING = 3


def resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Cut short or repeated."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def sequences(recording: Recording, sizes: Sizes, rows: int, length: int) -> Request:
    """Every second row is padded on the left, if the model is told its positions."""
    prompt = recording.prompt
    assert prompt is not None
    device, text = prompt.tokens.device, torch.cat(recording.text)
    places = torch.arange(length)[None] - _PADDING * (torch.arange(rows)[:, None] % 2)
    mask = (places >= 0) | (not sizes.takes_positions) | (length <= _PADDING)
    positions = places.clamp(min=0).to(device) if sizes.takes_positions else None
    encoded, source_mask = (x if x is None else resized(x, 0, rows) for x in (prompt.encoded, prompt.source_mask))
    return Request(
        text[places % len(text)].to(device), mask.long().to(device), positions, None, 1, encoded, source_mask
    )


def usual_prompt(recording: Recording, sizes: Sizes) -> tuple[int, int]:
    """The rows and tokens of the piece that the general kernels are chosen for."""
    assert recording.prompt is not None
    rows, count = recording.prompt.tokens.shape
    return next(size for size in sizes.batches if size >= rows), min(max(count, 2), sizes.chunk)


class Examples:
    """Arguments for a step."""

    def __init__(self, step: Step, projection: Projection | None, recording: Recording) -> None:
        self._step, self._recording, self._sizes = step, recording, step.sizes
        self._real = real = sequences(recording, step.sizes, 2, min(_REAL_PAST, step.sizes.capacities[0]))
        self._encoded = _encoder_arguments(real, step.sizes, projection)
        self._past = [real.tokens.new_zeros(x, dtype=step.sizes.cache_dtype) for x in step.sizes.past.sized(2, 1)]
        self._past = step(**self._call(2, real.tokens.shape[1], real.tokens.shape[1], 0))["new"]

    def calls(self) -> list[dict[str, Any]]:
        """A usual piece of a prompt, a first one and the largest; then one token for each batch size and capacity."""
        sizes, (usual, count) = self._sizes, usual_prompt(self._recording, self._sizes)
        first, last = sizes.capacities[0], sizes.capacities[-1]
        calls = [
            self._call(usual, count, first, min(_REAL_PAST, first - count)),
            self._call(usual, max(count, min(_PADDING + 1, sizes.chunk)), first, 0),
            self._call(sizes.batches[-1], sizes.chunk, last, last - sizes.chunk),
        ]
        for rows, capacity in itertools.product(sizes.batches, sizes.capacities):
            calls.append(
                self._call(rows, 1, capacity, min(_REAL_PAST, first - 1) if capacity == first else capacity - 1)
            )
        return calls

    def step_agrees_with(self, model: Any) -> bool:
        """Some models take the end of the cache for the place of the new tokens, which is wrong if it has room left."""
        dialect, length = self._step.dialect, self._real.tokens.shape[1]
        got = self._step(**self._call(2, 1, self._sizes.capacities[-1], length - 1))["logits"]
        want = model(**dialect.arguments(self._real), **dialect.last_logits_only).logits[:, -1]
        return is_close(got, want, TOLERANCES["bf16"])  # the checks of the engine are the fine ones

    def _call(self, rows: int, count: int, capacity: int, offset: int) -> dict[str, Any]:
        whole, new = sequences(self._recording, self._sizes, rows, capacity), slice(offset, offset + count)
        assert whole.mask is not None
        filled = (torch.arange(capacity, device=whole.tokens.device) < offset)[:, None]
        arguments = {
            "tokens": whole.tokens[:, new],
            "offset": whole.tokens.new_tensor([offset]),
            "mask": whole.mask.bool(),
            "past": [resized(resized(stack, 1, rows), 3, capacity) * filled for stack in self._past],
        }
        if whole.positions is not None:
            arguments["positions"] = whole.positions[:, new]
        if self._encoded:
            arguments["cross"] = [resized(stack, 1, rows) for stack in self._encoded["cross"]]
        if self._sizes.takes_source_mask:
            arguments["source_mask"] = resized(self._encoded["mask"], 0, rows)
        return arguments


def _encoder_arguments(request: Request, sizes: Sizes, projection: Projection | None) -> dict[str, Any]:
    if projection is None or request.encoded is None:
        return {}
    mask = torch.arange(sizes.source, device=request.tokens.device).expand(2, -1) < request.encoded.shape[1]
    if request.source_mask is not None:
        mask = mask & resized(request.source_mask, 1, sizes.source).bool()
    stacks = projection(request.encoded)
    return {"cross": [resized(stack, 3, sizes.source).to(sizes.cache_dtype) for stack in stacks], "mask": mask}
