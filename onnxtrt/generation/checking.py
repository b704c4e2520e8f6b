"""Checking many steps of a decoder on forced tokens, so that an error which builds up in the cache shows.

Sequences that choose their own tokens part ways at the first near-tie, after which nothing could be compared.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxtrt import validate
from onnxtrt.core.tensors import to_numpy
from onnxtrt.core.tolerances import Precision
from onnxtrt.generation.calls import Dialect
from onnxtrt.generation.decoder import Decoder
from onnxtrt.generation.examples import resized, sequences
from onnxtrt.generation.recording import Keys, Recording
from onnxtrt.pipeline.job import Job
from onnxtrt.report.data import StageInfo
from onnxtrt.report.wording import counted
from onnxtrt.validating.judge import Case
from onnxtrt.validating.limits import Limits
from onnxtrt.validating.measure import scale_of

Comparison = tuple[str, torch.Tensor, torch.Tensor]  # a label, the decoder's logits and PyTorch's

_STEPS = 32


class Teacher:
    """Gives a job the logits that PyTorch gave it, so that it takes the same tokens, and keeps the decoder's."""

    def __init__(self, recording: Recording) -> None:
        self._keys, self._logits = Keys(), {key: collections.deque(each) for key, each in recording.logits.items()}
        self._pairs: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def __call__(self, past: int, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if not (waiting := self._logits.get(self._keys(past, tokens))):
            return logits
        want = waiting.popleft()
        self._pairs.setdefault(self._keys.starts, []).append((logits.to("cpu", copy=True), want))
        return want.to(logits.device)

    def comparisons(self) -> Iterator[Comparison]:
        for number, pairs in self._pairs.items():
            got, want = map(torch.cat, zip(*pairs, strict=True))
            yield f"{counted(len(pairs), 'step')} of the job's generation {number}", got, want


def long_runs(model: Any, decoder: Decoder, recording: Recording, every_size: bool) -> Iterator[Comparison]:
    """Against one call of the model, without a cache. Each run grows into the next capacity, or fills the last."""
    sizes, dialect = decoder.sizes, Dialect(model)
    ends = [min(size + _STEPS // 2, sizes.capacities[-1]) for size in sizes.capacities]
    for end in ends if every_size else ends[:1]:
        steps, whole = min(_STEPS, end // 2), sequences(recording, sizes, 2, end)
        with torch.no_grad():
            last = dict.fromkeys(dialect.last_logits_only, steps + 1)
            want = model(**dialect.arguments(whole), **last).logits[:, -steps - 1 :].cpu()
        for rows in sizes.batches if every_size else [min(sizes.batches[-1], 2)]:
            given = (whole.tokens, whole.mask, whole.positions, whole.encoded, whole.source_mask)
            tokens, mask, positions, encoded, source_mask = (x if x is None else resized(x, 0, rows) for x in given)
            assert tokens is not None
            with decoder.in_use():
                decoder.start(rows, encoded, source_mask)
                mask, positions = (x if x is None else x[:, :-steps] for x in (mask, positions))
                got = [decoder.read(tokens[:, :-steps], mask, positions)[-2:, 0].cpu()]
                got += [decoder.step(column)[-2:].to("cpu", copy=True) for column in tokens[:, -steps:].T]
            label = f"{steps} steps up to token {end}, in a batch of {rows}"
            yield label, torch.cat(got), resized(want, 0, rows)[-2:].transpose(0, 1).flatten(0, 1)


def judged(job: Job, name: str, own: Precision, comparisons: Sequence[Comparison]) -> StageInfo:
    """`own` is the precision that the model itself computes in."""
    tolerance = job.options.tolerance
    limits = Limits(
        False, job.options.precision, tolerance if not isinstance(tolerance, Mapping) else None, {"logits": own}
    )
    cases = {_case(label, to_numpy(want)): {"logits": to_numpy(got)} for label, got, want in comparisons}
    stage = validate.compare_results("call", cases, limits)
    same = torch.cat([got.argmax(-1) == want.argmax(-1) for _, got, want in comparisons])
    stage.part, stage.candidate = name, "the decoder, step by step on forced tokens"
    stage.note = f"The likeliest token is PyTorch's in {int(same.sum())} of {len(same)} places. {stage.note}".strip()
    return stage


def _case(label: str, want: np.ndarray) -> Case:
    """Only differences between logits matter, so one that is near zero by chance has no finer scale of its own."""
    values = want.astype(np.float32)
    top = scale_of(values).top
    return Case(label, {}, {"logits": want}, scales={"logits": scale_of(np.where(np.abs(values) < top, top, values))})
