"""Choosing, for each trial, an input that the original model accepts, and saying what was dropped or replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from onnxtrt.core.failures import is_out_of_memory
from onnxtrt.core.network import Feed, Shape
from onnxtrt.core.program import Trial
from onnxtrt.samples import Variation

NEW_NANS = "the model gives NaN or infinity there"
_NO_MEMORY = "there is not enough memory"

# Runs the original on a labelled input. Raises Refused.
MakeTrial = Callable[[str, Feed], Trial]


class Refused(Exception):
    """The original model fails on a made-up input, or makes nothing meaningful of it. The message says how."""

    @property
    def lacks_memory(self) -> bool:
        """PyTorch and ONNX Runtime have no exception type for this on the CPU, so their own words are searched."""
        error = self.__cause__
        while error is not None and error.__cause__ is not None:
            error = error.__cause__
        return isinstance(error, MemoryError) or is_out_of_memory(str(error))


class Chooser:
    def __init__(self, make_trial: MakeTrial, trials: Iterable[Trial] = ()) -> None:
        self.trials = list(trials)
        self._make_trial = make_trial
        self._notes: list[str] = []
        self._replaced: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        if not self._replaced:
            return list(self._notes)
        labels, reason = ", ".join(self._replaced), next(iter(self._replaced.values()))
        return [
            *self._notes,
            f"Values closer to the sample's stand in for the first ones made up ({labels}): {reason}.",
        ]

    def note(self, text: str) -> None:
        self._notes.append(text)

    def add(self, variation: Variation) -> None:
        try:
            self.require(variation)
        except Refused as reason:
            self.note(f"Not checked on the {variation.label}: {reason}.")

    def require(self, variation: Variation) -> None:
        """Keep the first of the feeds that the model accepts, under a label that is true of it. Raises Refused."""
        reasons = [variation.shortfall] if variation.shortfall else []
        too_large: list[dict[str, Shape]] = []
        try:
            for feed in variation.feeds:
                if (shapes := shapes_of(feed)) in too_large:
                    continue
                label = variation.label
                if variation.shapes is not None and shapes != variation.shapes:
                    label = label_for(shapes)
                elif reasons and variation.fallback:
                    label = variation.fallback
                try:
                    self.trials.append(self._make_trial(label, feed))
                except Refused as refusal:
                    reasons.append(_NO_MEMORY if refusal.lacks_memory else str(refusal).rstrip("."))
                    too_large += [shapes] * refusal.lacks_memory
                else:
                    return self._note_substitute(variation, label, reasons)
        except MemoryError:
            reasons.append(_NO_MEMORY)
        raise Refused(reasons[0] if reasons else "no such input could be made up")

    def _note_substitute(self, variation: Variation, label: str, reasons: list[str]) -> None:
        if label != variation.label:
            reason = reasons[0] if reasons else "no such input could be made up"
            self.note(f"Not checked on the {variation.label}: {reason}. The trial '{label}' takes its place.")
        elif reasons and not variation.is_any:
            self._replaced[label] = reasons[0]


def shapes_of(feed: Feed) -> dict[str, Shape]:
    return {name: array.shape for name, array in feed.items()}


def label_for(shapes: Mapping[str, Shape]) -> str:
    return "shapes " + ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes.values())
