"""From a recipe to built engines. A node that TensorRT refuses is tried in fp32, then rewritten, then left outside."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from onnxtrt import precision
from onnxtrt.build import Refusal
from onnxtrt.core.network import Network, is_random
from onnxtrt.core.segments import TENSORRT, Segment
from onnxtrt.errors import ConversionError
from onnxtrt.partition import Partition, never_for_tensorrt
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.layer_precisions import held_in_fp32
from onnxtrt.pipeline.recipe import Recipe, rejecting
from onnxtrt.pipeline.refusals import RefusalSearch
from onnxtrt.pipeline.task import Task
from onnxtrt.tensorrt_api import repeats_random_numbers

_SAME_NUMBERS = "TensorRT-RTX gives the same random numbers in every call"


@dataclasses.dataclass(frozen=True, eq=False)
class Draft:
    """A recipe with its precisions chosen. `partition` is of its graph with those types."""

    recipe: Recipe
    partition: Partition


@dataclasses.dataclass(frozen=True, eq=False)
class Build(Draft):
    """The draft that was built in the end."""

    segments: Sequence[Segment]


def accepted_by_parser(task: Task, recipe: Recipe) -> Recipe:
    """The parser finds most of what TensorRT refuses, at a fraction of the cost of a build."""
    search = RefusalSearch(task.job)
    while refused := _ask_builder(task, search, recipe, recipe.partition(), build=False)[1]:
        recipe = rejecting(task, recipe, refused)
    return recipe


def start_building(task: Task, recipe: Recipe) -> Draft:
    """Choose the precisions, and begin the builds in the background. `build_engines` goes on from the result."""
    draft = drafted(task, recipe)
    for backend, indices in draft.partition.groups:
        if backend == TENSORRT:
            segment = draft.partition.candidates(backend, indices)[0]
            task.job.builder.start(segment.network, *segment.profiles)
    return draft


def build_engines(task: Task, start: Recipe | Draft) -> Build:
    draft = start if isinstance(start, Draft) else start_building(task, start)
    search = RefusalSearch(task.job)
    while True:
        segments, refused = _ask_builder(task, search, draft.recipe, draft.partition, build=True)
        if not refused:
            return Build(draft.recipe, draft.partition, segments)
        draft = drafted(task, _in_full_precision(draft.recipe, refused) or rejecting(task, draft.recipe, refused))


def with_plan(job: Job, segment: Segment) -> Segment:
    """For an engine that the model can do without. Raises ConversionError if it is refused."""
    if segment.backend != TENSORRT or segment.plan is not None:
        return segment
    if isinstance(plan := job.builder.build(segment.network, *segment.profiles), Refusal):
        raise ConversionError(f"TensorRT does not build that engine ({plan.message})")
    return dataclasses.replace(segment, plan=plan)


def choose_precisions(task: Task, recipe: Recipe, requested: str) -> precision.Assignment:
    network = recipe.network
    with task.job.step("precision"):
        return precision.choose(network, requested, task.feeds_for(network), meter=task.range_meter(network))


def drafted(task: Task, recipe: Recipe) -> Draft:
    recipe = _with_precisions(task, recipe)
    with task.job.step("precision"):
        lowered = recipe.assignment and task.tensor_info(precision.lower(recipe.network, recipe.assignment))
    return Draft(recipe, Partition(lowered or recipe.tensor_info, recipe.outside))


def _with_precisions(task: Task, recipe: Recipe) -> Recipe:
    requested = task.job.options.precision
    assignment = recipe.assignment or (choose_precisions(task, recipe, requested) if requested else None)
    if assignment is None:
        return recipe
    present = {node.name for node in recipe.network.nodes}
    forced = {**dict.fromkeys(recipe.outside, "runs outside TensorRT"), **recipe.full_precision}
    forced = {name: why for name, why in forced.items() if name in present}
    return recipe.assigning(assignment.keeping(forced | held_in_fp32(task, recipe.network)))


def _in_full_precision(recipe: Recipe, refused: Mapping[str, str]) -> Recipe | None:
    """The recipe with the refused nodes in fp32, or None if all of them are in fp32 already."""
    if (assignment := recipe.assignment) is None or assignment.precision == "fp32":
        return None
    lowered = [node.name for node in recipe.network.nodes if node.name in refused and node.name not in assignment.kept]
    reasons = dict.fromkeys(lowered, f"TensorRT refuses it in {assignment.precision}")
    return dataclasses.replace(recipe, full_precision={**recipe.full_precision, **reasons}) if lowered else None


def _ask_builder(
    task: Task, search: RefusalSearch, recipe: Recipe, partition: Partition, build: bool
) -> tuple[list[Segment], dict[str, str]]:
    """The segments; or else the nodes that are refused, with the reasons."""
    job = task.job
    excluded = never_for_tensorrt(partition.tensor_info, task.part.calls, bool(job.options.plugins), job.target.flavour)
    excluded |= _random_nodes(job, partition.network)
    if refused := {name: reason for name, reason in excluded.items() if name not in recipe.outside}:
        return [], refused
    segments = []
    with job.step("build"):
        for backend, indices in partition.groups:
            if backend != TENSORRT:
                segments += partition.candidates(backend, indices) if build else []
            elif isinstance(result := search.attempt(partition, indices, build), Refusal):
                job.builder.abandon()
                return [], search.culprits(partition, indices, result, build)
            else:
                segments.append(result)
    return segments, {}


def _random_nodes(job: Job, network: Network) -> dict[str, str]:
    """Random operators, where TensorRT would make them constant and the user allows them to run elsewhere."""
    names = [node.name for node in network.nodes if repeats_random_numbers(job.target.flavour) and is_random(node)]
    if names and not job.options.may_fall_back:
        job.note(f"{_SAME_NUMBERS}, so the engine is not random. Allow fallback to get new ones each time.")
        return {}
    return dict.fromkeys(names, _SAME_NUMBERS)
