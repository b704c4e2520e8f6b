"""Choosing whether filters and a detector's post-processing get fixed sizes, and how many rounds of suppression."""

from __future__ import annotations

import dataclasses

import onnx.parser

from onnxtrt.core.counts import INCOMPLETE, SHAPE_SUFFIX
from onnxtrt.core.network import Network, cast_feed, take_ownership
from onnxtrt.core.program import Part
from onnxtrt.errors import ConversionError
from onnxtrt.pipeline.recipe import Recipe, operated
from onnxtrt.pipeline.task import Task
from onnxtrt.reference.fast import open_fast_reference
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.surgery import repairs
from onnxtrt.surgery.counted import SUPPRESSION, fix_filtered_sizes, with_counts

_ROUNDS = (24, 128, 512)  # the first is several times what the boxes of a trained detector need
_STAYS = "NonMaxSuppression stays outside TensorRT, because"
# The parser's word will not do: TensorRT-RTX 1.4 parses this and cannot build it.
_ONE_FILTER = """<ir_version: 10, opset_import: ["": 20]>
filter (bool[8] mask) => (int64[1,count] places) { [filter] places = NonZero(mask) }"""


def with_fixed_sizes(task: Task, recipe: Recipe) -> Recipe:
    """With the fewest rounds that complete the user's own calls. The same recipe if none do."""
    if not any(node.op_type == SUPPRESSION and not node.domain for node in recipe.network.nodes):
        return _with_fixed_filters(task, recipe)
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


def _with_fixed_filters(task: Task, recipe: Recipe) -> Recipe:
    """For a NonZero that TensorRT refuses. Outputs are padded only where rows are ranked too, as in a detector."""
    operators = {node.op_type for node in recipe.network.nodes}
    if "NonZero" not in operators:
        return recipe
    result, outcome = operated(task, recipe, [fix_filtered_sizes])
    if not outcome.rewrites or (_has_padded_outputs(task, result.network) and "TopK" not in operators):
        return recipe
    if task.job.builder.supports(Network(onnx.parser.parse_model(_ONE_FILTER), {})) is None:
        return recipe
    result = operated(task, result, repairs())[0]
    if not _completes(task, result.network):
        return recipe
    _explain(task, result.network)
    return result


def _has_padded_outputs(task: Task, network: Network) -> bool:
    return any(name + SHAPE_SUFFIX in network.output_names for name in task.part.network.output_names)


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
    if _has_padded_outputs(task, network):
        task.job.note(
            "In a bare plan, an output whose size depends on the data is padded with zeros. "
            f"Its real shape is in the output whose name is its own followed by '{SHAPE_SUFFIX}'."
        )
    if INCOMPLETE in network.output_names:
        task.job.note(
            f"A bare plan has the output '{INCOMPLETE}'. If that is 1, the call did not fit the engine's fixed sizes, "
            "as with too many candidate boxes, and its results are not to be used. The converted model computes such "
            "a call by the original graph."
        )
