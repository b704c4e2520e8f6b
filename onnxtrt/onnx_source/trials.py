"""Choosing the inputs to validate an ONNX model on: only those that the model itself can run."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from onnxtrt import samples
from onnxtrt.core.network import Feed
from onnxtrt.core.program import Computed, Trial
from onnxtrt.core.signature import Shape, Signature, TensorSpec
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.samples.capacity import Capacity, Cost
from onnxtrt.samples.choosing import NEW_NANS, Chooser, MakeTrial, Refused, shapes_of

Forward = Callable[[Feed], Computed | None]  # None for a graph that only TensorRT can run


def choose_trials(
    signature: Signature, given: Sequence[Feed], run: Forward, measure: Callable[[Feed], Cost]
) -> tuple[Chooser, MakeTrial]:
    """The trials with their notes, and the way to make more. `run` raises ConversionError to refuse."""
    labels = ["sample", *(f"given input {index + 1}" for index in range(1, len(given)))]
    trials = [_given_trial(label, feed, run) for label, feed in zip(labels, given, strict=False)]
    trials = trials or [_invent_sample(signature, run)]
    only_nans: dict[str, Trial] = {}

    def make_trial(label: str, feed: Feed) -> Trial:
        try:
            trial = Trial(label, feed, computed=run(feed))
        except ConversionError as error:
            raise Refused(str(error)) from error
        if not samples.is_meaningful(_results(trial), _results(trials[0])):
            only_nans.setdefault(label, trial)
            raise Refused(NEW_NANS)
        return trial

    chooser, sample = Chooser(make_trial, trials), trials[0].feed
    if signature.inputs and not given:
        chooser.note("The checks ran on made-up data. Real data (--inputs, or a sample) makes them stronger.")
    for variation in Capacity(sample, measure).variations(signature):
        label, end = variation.label, variation.range_end
        try:
            chooser.require(dataclasses.replace(variation, make=partial(_offered, signature, sample, variation)))
        except Refused as reason:
            if label in only_nans:
                chooser.trials.append(only_nans[label])
                chooser.note(f"The check on the {label} is weak: {NEW_NANS}, on all the data that was made up.")
            elif end is None:
                chooser.note(f"Not checked on the {label}: {reason}.")
            elif end not in map(shapes_of, given):
                raise InputError(
                    f"the model itself fails at the {label} of the range ({_spell(end)}): {reason}. "
                    "Narrow the range, or give real data of that size with --inputs (in Python: `inputs`)."
                ) from reason
    for variation in samples.paddings(sample):
        chooser.add(variation)
    return chooser, make_trial


def _offered(signature: Signature, sample: Feed, variation: samples.Variation) -> Iterator[Feed]:
    tied = () if variation.shortfall else _tied_feeds(signature, sample, variation.label)
    feeds = itertools.chain(variation.feeds, tied)
    return (feed for feed in feeds if variation.range_end in (None, shapes_of(feed)))


def _results(trial: Trial) -> Feed:
    return trial.computed.results if trial.computed else {}


def _given_trial(label: str, feed: Feed, run: Forward) -> Trial:
    try:
        return Trial(label, feed, given=True, computed=run(feed))
    except ConversionError as error:
        raise InputError(
            f"the model itself fails on the {label}: {error} Check the data's shapes and values, and the file."
        ) from error


def _invent_sample(signature: Signature, run: Forward) -> Trial:
    """The first made-up feed that brings no NaNs, or else the first that runs at all."""
    runnable, refusal = None, None
    for careful in (False, True):
        feed = {spec.name: samples.invent(spec, 0, careful) for spec in signature.inputs}
        try:
            trial = Trial("made-up sample", feed, computed=run(feed))
        except ConversionError as error:
            refusal = refusal or error
            continue
        if samples.is_meaningful(_results(trial), {}):
            return trial
        runnable = runnable or trial
    if runnable is None:
        shapes = _spell({spec.name: spec.opt for spec in signature.inputs})
        raise InputError(
            f"the model itself fails on made-up data for {shapes}: {refusal} "
            "Check those shapes, or give real data with --inputs (in Python: a sample)."
        ) from refusal
    return runnable


def _tied_feeds(signature: Signature, sample: Feed, label: str) -> Iterator[Feed]:
    """Files often name every dimension apart, though some must be equal. These feeds keep all that look alike equal."""
    specs = []
    for spec in signature.inputs:
        looks = zip(spec.low, spec.opt, spec.high, sample[spec.name].shape, strict=True)
        symbols = tuple(symbol and str(look) for symbol, look in zip(spec.symbols, looks, strict=True))
        specs.append(dataclasses.replace(spec, symbols=symbols))
    if _symbol_count(specs) < _symbol_count(signature.inputs):
        for variation in samples.variations(Signature(tuple(specs)), sample):
            yield from variation.feeds if variation.label == label else ()


def _symbol_count(specs: Sequence[TensorSpec]) -> int:
    return len({symbol for spec in specs for symbol in spec.symbols})


def _spell(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"'{name}' {list(shape)}" for name, shape in shapes.items()) or "no inputs"
