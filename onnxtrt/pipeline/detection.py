"""Choosing whether a detector's post-processing gets fixed sizes, and how many rounds of suppression."""

from __future__ import annotations

import dataclasses

from onnxtrt.core.counts import INCOMPLETE, SHAPE_SUFFIX
from onnxtrt.core.network import Network, cast_feed, take_ownership
from onnxtrt.core.program import Part
from onnxtrt.errors import ConversionError
from onnxtrt.pipeline.recipe import Recipe, operated
from onnxtrt.pipeline.task import Task
from onnxtrt.reference.fast import open_fast_reference
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.surgery import repairs
from onnxtrt.surgery.counted import SUPPRESSION, with_counts

_ROUNDS = (24, 128, 512)  # the first is several times what the boxes of a trained detector need
_STAYS = "NonMaxSuppression stays outside TensorRT, because"


def with_fixed_sizes(task: Task, recipe: Recipe) -> Recipe:
    """With the fewest rounds that complete the user's own calls. The same recipe if none do."""
    if not any(node.op_type == SUPPRESSION and not node.domain for node in recipe.network.nodes):
        return recipe
    for rounds in _ROUNDS:
        result, outcome = operated(task, recipe, [with_counts(rounds)])
        if not outcome.rewrites:
            if rounds == _ROUNDS[0]:
                task.job.note(f"{_STAYS} {next(iter(outcome.declined.values()))}.")
                return recipe
            break
        result = operated(task, result, repairs())[0]
        if _completes(task, result.network):
            _explain(task, result.network)
            return result
    task.job.note(
        f"{_STAYS} the given inputs bring it more candidates or longer chains of overlaps than an engine holds."
    )
    return recipe


def with_original(built: BuiltPart, part: Part) -> BuiltPart:
    """A graph that has gained outputs needs the original beside it, for the calls that it cannot finish."""
    if len(built.outputs) == len(set(part.network.output_names)):
        return built
    take_ownership([part.network])
    return dataclasses.replace(built, original=part.network)


def _completes(task: Task, network: Network) -> bool:
    if INCOMPLETE not in network.output_names:
        return True
    trials = task.validator.known_trials
    reference = open_fast_reference(network, task.part.calls, [INCOMPLETE])
    with task.job.step("surgery"):
        try:
            feeds = (cast_feed(network, trial.feed) for trial in [t for t in trials if t.given] or trials[:1])
            return not any(reference.run(feed)[INCOMPLETE].any() for feed in feeds)
        except ConversionError:
            return True  # the check of the repaired graph reports this


def _explain(task: Task, network: Network) -> None:
    if task.part.name:
        return
    if any(name + SHAPE_SUFFIX in network.output_names for name in task.part.network.output_names):
        task.job.note(
            "In a bare plan, an output whose size depends on the data is padded with zeros. "
            f"Its real shape is in the output whose name is its own followed by '{SHAPE_SUFFIX}'."
        )
    if INCOMPLETE in network.output_names:
        task.job.note(
            f"A bare plan has the output '{INCOMPLETE}'. If that is 1, the call had more candidate boxes or longer "
            "chains of overlaps than the engine holds, and its results are not to be used. The converted model "
            "computes such a call by the original graph."
        )
