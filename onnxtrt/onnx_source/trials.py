"""Choosing the inputs to validate an ONNX model on: only those that the model itself can run."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from onnxtrt import samples
from onnxtrt.core.network import Feed
from onnxtrt.core.program import Trial
from onnxtrt.core.signature import Shape, Signature, TensorSpec
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.samples.choosing import NEW_NANS, Chooser, MakeTrial, Refused, shapes_of

Forward = Callable[[Feed], Feed]


def choose_trials(signature: Signature, given: Sequence[Feed], run: Forward) -> tuple[Chooser, MakeTrial]:
    """The trials with their notes, and the way to make more. `run` raises ConversionError to refuse."""
    trials = [
        Trial(f"given input {index + 1}" if index else "sample", feed, given=True) for index, feed in enumerate(given)
    ]
    if trials:
        results = _run_given(trials[0], run)
        for trial in trials[1:]:
            _run_given(trial, run)
    else:
        feed, results = _invent_sample(signature, run)
        trials.append(Trial("made-up sample", feed))
    only_nans: dict[str, Trial] = {}

    def make_trial(label: str, feed: Feed) -> Trial:
        try:
            is_meaningful = samples.is_meaningful(run(feed), results)
        except ConversionError as error:
            raise Refused(str(error)) from error
        if not is_meaningful:
            only_nans.setdefault(label, Trial(label, feed))
            raise Refused(NEW_NANS)
        return Trial(label, feed)

    chooser, sample = Chooser(make_trial, trials), trials[0].feed
    if signature.inputs and not given:
        chooser.note("The checks ran on made-up data. Real data (--inputs, or a sample) makes them stronger.")
    for variation in samples.variations(signature, sample):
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
    feeds = itertools.chain(variation.feeds, _tied_feeds(signature, sample, variation.label))
    return (feed for feed in feeds if variation.range_end in (None, shapes_of(feed)))


def _run_given(trial: Trial, run: Forward) -> Feed:
    try:
        return run(trial.feed)
    except ConversionError as error:
        raise InputError(
            f"the model itself fails on the {trial.label}: {error} Check the data's shapes and values, and the file."
        ) from error


def _invent_sample(signature: Signature, run: Forward) -> tuple[Feed, Feed]:
    """The first made-up feed that brings no NaNs, or else the first that runs at all, with its results."""
    runnable, refusal = None, None
    for careful in (False, True):
        feed = {spec.name: samples.invent(spec, 0, careful) for spec in signature.inputs}
        try:
            results = run(feed)
        except ConversionError as error:
            refusal = refusal or error
            continue
        if samples.is_meaningful(results, {}):
            return feed, results
        runnable = runnable or (feed, results)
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
