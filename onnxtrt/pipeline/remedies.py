"""What is tried, in the order of `REMEDIES`, when an attempt fails.

A remedy takes the failed attempt and returns the one to go on from: the same one if it does not apply or did not help.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from onnxtrt import precision, validate
from onnxtrt.partition import KERNEL_FAILED
from onnxtrt.pipeline.checking import Attempt, check_build, check_rounding, try_recipe
from onnxtrt.pipeline.diagnosing import Diagnosis
from onnxtrt.pipeline.engines import Build, build_engines, choose_precisions, drafted
from onnxtrt.pipeline.faults import Workarounds, engine_nodes
from onnxtrt.pipeline.recipe import Recipe, not_rewritten, rejecting
from onnxtrt.pipeline.task import Task

_SEARCH_BUILDS, _SEARCH_SECONDS = 10, 45
_UNRUNNABLE_NODES, _UNRUNNABLE_SECONDS = 16, 180  # they are found one at a time
_FAULTS = 6  # located and worked around, one after another


@dataclasses.dataclass(frozen=True, eq=False)
class Situation:
    """`plain` is the recipe without the rewrites for speed."""

    task: Task
    plain: Recipe
    diagnosis: Diagnosis

    @property
    def precision(self) -> str:
        return self.task.job.options.precision or self.task.validator.own_precision

    def allows(self, recipe: Recipe) -> bool:
        return self.task.job.options.may_fall_back or not recipe.nodes_outside

    @functools.cached_property
    def plain_attempt(self) -> Attempt:
        """Made once. If it fails, its engines are unloaded while other remedies are tried."""
        attempt = try_recipe(self.task, self.plain)
        return dataclasses.replace(attempt, executor=None) if attempt.failed else attempt


Remedy = Callable[[Situation, Attempt], Attempt]


def reject_unrunnable_nodes(situation: Situation, attempt: Attempt) -> Attempt:
    """TensorRT makes some of its checks on dynamic shapes only when the engine runs."""
    job = situation.task.job
    deadline = job.deadline(_UNRUNNABLE_SECONDS)
    for _ in range(_UNRUNNABLE_NODES):
        if attempt.run_error is None or attempt.build is None or not situation.allows(attempt.recipe):
            break
        if deadline.has_passed:
            job.note(f"The search for nodes that an engine cannot run stopped after {deadline.seconds:.0f} s.")
            break
        # TensorRT also names the node's operands, which come before it in the graph.
        names = [node.name for node in engine_nodes(attempt.build.partition) if node.name in attempt.run_error.names]
        if not names:
            break
        reason = "TensorRT builds it, but fails to run it on some of the shapes"
        attempt = try_recipe(situation.task, rejecting(situation.task, attempt.recipe, {names[-1]: reason}), attempt)
    return attempt


def drop_rewrites_for_speed(situation: Situation, attempt: Attempt) -> Attempt:
    """One build shows whether those are at fault, where locating a fault takes dozens.

    Where half precision's rounding is the likelier cause, that is tried first, and this only at the end.
    """
    stage = attempt.final
    is_rounding = stage is not None and (stage.name == "precision" or stage.verdict == "sensitive")
    if not attempt.recipe.is_rewritten_for_speed or (is_rounding and situation.precision != "fp32"):
        return attempt
    return attempt if situation.plain_attempt.failed else situation.plain_attempt


def keep_more_in_fp32(situation: Situation, attempt: Attempt) -> Attempt:
    """Without a GPU the rounding is simulated, so only the result of the search is built."""
    task, job, recipe = situation.task, situation.task.job, attempt.recipe
    if situation.precision == "fp32" or attempt.final is None or attempt.final.verdict == "unstable":
        return attempt
    passed: tuple[precision.Assignment, Build] | None = None

    def score(assignment: precision.Assignment) -> float:
        nonlocal passed
        with job.step(f"trying {len(assignment.kept)} nodes in fp32"):
            if not job.has_gpu:
                return validate.score(check_rounding(task, drafted(task, recipe.assigning(assignment))))
            tried = try_recipe(task, recipe.assigning(assignment), attempt, repeats=1)
        if tried.build is not None and not tried.failed:
            passed = assignment, tried.build
        return validate.score(tried.stages[-1])

    found: precision.Assignment | None
    start = recipe.assignment or choose_precisions(task, recipe, situation.precision)
    if recipe.assignment is None and score(start) <= 1:
        found = start
    else:
        feeds, deadline = task.feeds_for(recipe.network), job.deadline(_SEARCH_SECONDS)
        with job.step("ranking the nodes by their rounding"):
            found = precision.search(recipe.network, start, feeds, task.part.calls, score, _SEARCH_BUILDS, deadline)
        if deadline.has_passed:
            job.note(f"The search for precisions stopped after {deadline.seconds:.0f} s, before it was done.")
    if found is None:
        return attempt
    build = passed[1] if passed is not None and passed[0] == found else build_engines(task, recipe.assigning(found))
    return attempt if (better := check_build(task, build, attempt)).failed else better


def work_around_faults(situation: Situation, attempt: Attempt) -> Attempt:
    """For nodes that TensorRT builds but computes wrongly."""
    workarounds = Workarounds(situation.task)
    for tries_left in reversed(range(_FAULTS)):
        stage = attempt.failed
        if attempt.build is None or stage is None or (stage.name, stage.verdict) != ("engine", "wrong"):
            break
        located = situation.diagnosis.fault_of(attempt)
        found = located and workarounds.find(attempt.build, located, last_try=not tries_left)
        if not found or not situation.allows(found.recipe):
            break
        situation.diagnosis.note_remedy(attempt, found.description)
        attempt = try_recipe(situation.task, found.recipe, attempt)
    return attempt


def leave_kernels_to_onnx_runtime(situation: Situation, attempt: Attempt) -> Attempt:
    """A kernel in PyTorch may differ from ONNX Runtime where the standard leaves room, as for the order of NaNs."""
    if attempt.build is None or attempt.final is None or attempt.final.name != "engine":
        return attempt
    names = attempt.build.partition.nodes_with_kernels()
    if not (reasons := {name: KERNEL_FAILED for name in names if name in attempt.recipe.outside}):
        return attempt
    recipe = dataclasses.replace(attempt.recipe, outside={**attempt.recipe.outside, **reasons})
    better = try_recipe(situation.task, recipe, attempt)
    return attempt if better.failed else better


def start_again_without_rewrites_for_speed(situation: Situation, attempt: Attempt) -> Attempt:
    """The rewrites for speed may be one cause of several."""
    if not attempt.recipe.is_rewritten_for_speed:
        return attempt
    situation.diagnosis.divergences.clear()
    return _mended(situation, situation.plain_attempt)


def start_again_without_rewriting_refused_nodes(situation: Situation, attempt: Attempt) -> Attempt:
    """A rewrite may round differently from its node, and some models magnify the least change."""
    task = situation.task
    if attempt.failed is not attempt.surgery or not attempt.recipe.offered or not task.job.options.may_fall_back:
        return attempt
    result = _mended(situation, try_recipe(task, not_rewritten(task, attempt.recipe)))
    if not result.failed:
        task.job.note("The nodes that TensorRT refuses are not rewritten, because the model did not pass that way.")
    return result


REMEDIES: Sequence[Remedy] = (
    reject_unrunnable_nodes,
    drop_rewrites_for_speed,
    keep_more_in_fp32,
    work_around_faults,
    leave_kernels_to_onnx_runtime,
    start_again_without_rewrites_for_speed,
    start_again_without_rewriting_refused_nodes,
)


def mend(situation: Situation, attempt: Attempt) -> Attempt:
    """The first attempt that passes, or else the last that failed."""
    with situation.task.job.step("search"):
        return _mended(situation, attempt)


def _mended(situation: Situation, attempt: Attempt) -> Attempt:
    for remedy in REMEDIES:
        if not attempt.failed:
            break
        attempt = remedy(situation, attempt)
    return attempt
