"""Proposing an engine that skips the padding of a batch of texts, and making up the calls that check it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxtrt.core.network import Feed, Network
from onnxtrt.core.padding import Packing, Padding
from onnxtrt.core.program import Trial
from onnxtrt.core.segments import TENSORRT, Profile, Segment
from onnxtrt.ir.padding import Verdict, analysed
from onnxtrt.ir.padding.packing import find_body
from onnxtrt.pipeline.profiles import confirming
from onnxtrt.pipeline.profiles.dimensions import Dimensions, load
from onnxtrt.pipeline.profiles.ladder import choose_sizes, volume
from onnxtrt.pipeline.profiles.proposal import MOST_PROFILES, Proposal, with_profiles
from onnxtrt.pipeline.task import Task
from onnxtrt.samples.sizes import Sizes
from onnxtrt.surgery.packing import ROWS, WIDTH, pack

_MOST_REAL = 0.8  # of the tokens in the user's own calls; with less padding, reading the mask costs more than it saves
_LEAST_LOAD = 1  # likewise for a model that is too small
_TEXTS_PER_ROW = 8  # the embeddings and the pooling are computed for this many, so more would slow every call


def propose_packed(
    task: Task, network: Network, segments: Sequence[Segment], dimensions: Dimensions, verdict: Verdict
) -> Proposal | None:
    """Only for a model that is one engine, and that is not to be written as a bare plan and nothing else."""
    signature = task.part.signature
    symbols = {symbol for spec in signature.inputs for symbol in spec.symbols if symbol is not None}
    is_simple = len(verdict.exact) == len(dimensions.ranges) == len(symbols) == 2 and not signature.conditions
    if not is_simple or len(segments) != 1 or task.job.options.one_engine:
        return None
    if (work := load(network, dimensions.shapes(dimensions.usual))) < _LEAST_LOAD:
        return None
    from_one = {name: (1, high) for name, (_, high) in dimensions.ranges.items()}
    if (body := find_body(analysed(network, dimensions.axes, from_one), verdict)) is None:
        return None
    masks = [trial.feed[body.mask] for trial in task.part.trials if trial.given] or [task.validator.feeds[0][body.mask]]
    real = sum(np.count_nonzero(mask != verdict.fill[body.mask]) for mask in masks) / sum(mask.size for mask in masks)
    batch, length = str(body.rows.dimension), str(body.tokens.dimension)
    (fewest, most), (shortest, longest) = dimensions.ranges[batch], dimensions.ranges[length]
    if real > _MOST_REAL or most * longest >= 2**31:
        return None
    checked = max(volume(dimensions.sizes_in(feed)) for feed in task.validator.feeds)
    ranges = {ROWS: (1, most), WIDTH: (shortest, longest)}
    start = [{ROWS: min(most, checked // longest), WIDTH: longest}] if checked >= longest else []
    overhead = volume(dimensions.usual) / work
    ladder = choose_sizes(ranges, start, overhead, MOST_PROFILES, lambda sizes: volume(sizes) <= checked, real)
    ladder.sort(key=lambda sizes: (volume(sizes), sizes[WIDTH]))
    sizes = [{batch: min(max(_TEXTS_PER_ROW * s[ROWS], fewest), most), length: s[WIDTH]} | s for s in ladder]
    rewritten, slots = pack(body, longest)
    usual = dimensions.usual[batch], dimensions.usual[length]
    general = Profile({**segments[0].profiles[0].shapes, slots: ((1, shortest), usual, (most, longest))})
    shapes = [dimensions.shapes(each) | {slots: (each[ROWS], each[WIDTH])} for each in sizes]
    padding = Padding(
        {**verdict.axes, slots: (ROWS, WIDTH)},
        {**verdict.fill, slots: -1},
        sizes,
        verdict.first,
        packing=Packing(body.mask, slots, longest),
    )
    return Proposal([with_profiles(Segment(TENSORRT, rewritten, [general]), shapes)], padding, sizes)


def packed_trials(task: Task, dimensions: Dimensions, proposal: Proposal) -> list[Trial]:
    """For each fixed profile a call that nearly fills it, with two texts in as many of its rows as the batch allows."""
    padding = proposal.padding
    assert padding is not None and padding.packing is not None
    name, served_at = padding.packing.mask, confirming.routing(dimensions, proposal)
    batch, length = map(str, padding.axes[name])
    sample, fill = task.validator.feeds[0][name], padding.fill[name]
    shown = sample[sample != fill][:1]

    def feeds(sizes: Sizes) -> Iterator[Feed]:
        rows, width = sizes[ROWS], sizes[WIDTH]
        wanted = dimensions.shapes(sizes) | {padding.packing.slots: (rows, width)}  # type: ignore[union-attr]
        texts = max(min(2 * rows, sizes[batch]), dimensions.ranges[batch][0])
        for tokens in dict.fromkeys([max(width - 1, dimensions.ranges[length][0]), width]):
            shares = (np.array_split(np.arange(tokens), len(row)) for row in np.array_split(np.arange(texts), rows))
            lengths = np.array([max(len(share), 1) for row in shares for share in row])
            for feed in confirming.made_up(task, dimensions, {batch: texts, length: tokens}):
                visible = np.where(feed[name] == fill, shown, feed[name])
                mask = np.where(np.arange(tokens) < lengths[:, None], visible, fill).astype(sample.dtype)
                if served_at(feed := confirming.first_visible(feed | {name: mask}, padding)) == wanted:
                    yield feed

    return confirming.with_references(task, [feeds(sizes) for sizes in proposal.sizes])
