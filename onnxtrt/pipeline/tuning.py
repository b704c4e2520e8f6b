"""Letting the GPU choose, where a rewrite for speed helps one model and hurts another.

Only the layers around the rewritten nodes are built and timed, once with the rewrite and once without.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import onnx
import torch
from onnx import helper

from onnxtrt import precision, surgery
from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import Network, Shape, reads
from onnxtrt.core.segments import TENSORRT, Plan, Profile, Segment
from onnxtrt.core.subgraph import ancestors, extract, free_inputs
from onnxtrt.core.tensors import declared_dtype
from onnxtrt.ir.passes import Kind, Pass
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.recipe import Recipe, operated, with_passes
from onnxtrt.pipeline.task import Task
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.runner import Bind, Buffers
from onnxtrt.runtime.stopwatch import least_seconds
from onnxtrt.surgery import speed

REPEATS_ALONE = 4  # of a few layers in a row, so that the clock's own time hardly counts
_CLEAR_WIN = 0.97  # a rewrite is dropped only if the time falls below this fraction
_NEIGHBOURS = 4  # how many nodes away a layer can be, and still be fused with a rewritten one
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def passes_for_speed(job: Job) -> list[Pass]:
    half = job.options.precision in ("fp16", "bf16")
    passes = (step for step in surgery.all_passes() if step.kind is Kind.FOR_SPEED)
    return [step for step in passes if half or step.accuracy != "approximate"]


@dataclasses.dataclass(frozen=True, eq=False)
class Bout:
    """A contested rewrite that applies, and the recipe before and after it."""

    step: Pass
    before: Recipe
    after: Recipe


def for_speed(task: Task, plain: Recipe, timed: bool) -> tuple[Recipe, list[Bout]]:
    """The recipe with every rewrite for speed, and those on the way to it that are to be timed."""
    passes = passes_for_speed(task.job)
    if not timed:
        return with_passes(task, plain, passes), []
    contested = [step for step in speed.CONTESTED if step in passes]
    return _one_by_one(task, with_passes(task, plain, _uncontested(task.job)), contested)


def _uncontested(job: Job) -> list[Pass]:
    return [step for step in passes_for_speed(job) if step not in speed.CONTESTED]


def _one_by_one(task: Task, recipe: Recipe, steps: Iterable[Pass]) -> tuple[Recipe, list[Bout]]:
    bouts = []
    for step in steps:
        if any(node.op_type in step.operators for node in recipe.network.nodes):
            rewritten, outcome = operated(task, recipe, [step])
            if outcome.rewrites:
                settled = operated(task, rewritten, [*surgery.repairs(), *_uncontested(task.job)])[0]
                bouts.append(Bout(step, recipe, settled))
                recipe = settled
    return recipe, bouts


class Contest:
    """Making one starts two builds for each bout, at the precisions that were chosen for the last one's result."""

    def __init__(self, task: Task, bouts: Sequence[Bout], assignment: precision.Assignment | None) -> None:
        self._task = task
        self._pieces: dict[Bout, list[Network]] = {}
        with task.job.step("tune"):
            for bout in bouts:
                pieces = _pieces(bout)
                self._pieces[bout] = [precision.lower(piece, assignment) if assignment else piece for piece in pieces]
                for piece in self._pieces[bout]:
                    task.job.builder.start(piece)

    def faster_recipe(self) -> Recipe | None:
        """The one without the rewrites that lose, or None if all stay."""
        bouts = list(self._pieces)
        with self._task.job.step("tune"):
            losers = [bout for bout in bouts if self._loses(bout)]
        if not losers:
            return None
        later = [bout.step for bout in bouts[bouts.index(losers[0]) :] if bout not in losers]
        return _one_by_one(self._task, losers[0].before, later)[0]

    def _loses(self, bout: Bout) -> bool:
        job = self._task.job
        built = [(piece, job.builder.build(piece)) for piece in self._pieces[bout]]
        segments = [Segment(TENSORRT, piece, [Profile()], plan) for piece, plan in built if isinstance(plan, Plan)]
        if len(segments) < 2:
            return False
        with_it, without = seconds_of(job, segments)
        loses = without < _CLEAR_WIN * with_it
        job.note(
            f"Timed on the GPU, {bout.step.name} {'went' if loses else 'stayed'}: "
            f"the layers concerned take {1e3 * with_it:.3f} ms with, {1e3 * without:.3f} ms without."
        )
        return loses


def _pieces(bout: Bout) -> list[Network]:
    """The same layers after the rewrite and before it, at the usual shapes. Empty if none stands alone."""
    before, after = bout.before, bout.after
    info, nodes = before.tensor_info, before.network.nodes
    shapes = info.usual_shapes(measure=True)
    kept = {node.name for node in after.network.nodes}
    # Of the rewritten nodes that have the same operator and shapes, one stands for all.
    forms = {(n.op_type, *map(shapes.get, (*n.input, *n.output))): n for n in nodes if n.name not in kept}
    inside = _with_neighbours(nodes, forms.values())
    made = {name for node in nodes if node.name in inside for name in node.output}
    common = {name for node in after.network.nodes for name in node.output}.union(after.network.input_names)
    floats = {name for name in common if info.element_type(name) in _FLOATS and name in shapes}
    read = {name for node in nodes if node.name not in inside for name in reads(node)} | {*before.network.output_names}
    outputs = sorted(made & read & floats)
    pieces = [_piece(recipe, outputs, floats - made, shapes) for recipe in (after, before)]
    return [piece for piece in pieces if piece is not None] if outputs else []


def _with_neighbours(nodes: Sequence[onnx.NodeProto], start: Collection[onnx.NodeProto]) -> set[str]:
    """The names of these nodes, and of those on the way to the nearest products and convolutions on either side."""
    found = {node.name for node in start}
    for upstream in (True, False):
        front = list(start)
        for _ in range(_NEIGHBOURS):
            names = {name for node in front for name in (node.input if upstream else node.output)}
            reached = [node for node in nodes if not names.isdisjoint(node.output if upstream else node.input)]
            found.update(node.name for node in reached)
            front = [node for node in reached if node.op_type not in MATRIX_OPERATORS]
    return found


def _piece(recipe: Recipe, outputs: Sequence[str], stop: set[str], shapes: Mapping[str, Shape]) -> Network | None:
    network, info = recipe.network, recipe.tensor_info
    nodes = ancestors(network, outputs, stop)
    inputs = free_inputs(network, nodes)
    if not stop.issuperset(inputs) or any(node.name in recipe.outside for node in nodes):
        return None
    declared = [
        [helper.make_tensor_value_info(name, info.element_type(name), shapes[name]) for name in names]
        for names in (inputs, outputs)
    ]
    return extract(network, nodes, *declared)


def seconds_of(job: Job, segments: Sequence[Segment]) -> list[float]:
    """The time of each one's own kernels, with no copies in and out."""
    with torch.cuda.device(job.target.device):
        return least_seconds([_prepared(job, segment) for segment in segments], REPEATS_ALONE)


def _prepared(job: Job, segment: Segment) -> Callable[[], None]:
    executor = Executor([segment], {}, {}, job.target, job.cache)
    (runner,) = executor.lanes[0].runners
    values = {
        value.name: torch.ones(
            [dim.dim_value for dim in value.type.tensor_type.shape.dim],
            dtype=declared_dtype(value),
            device=executor.device,
        )
        for value in segment.network.inputs
    }

    def run(bind: Bind) -> None:
        bind(Buffers(dict(values), executor.device))(torch.cuda.current_stream().cuda_stream)

    run(runner.bind)
    return functools.partial(run, runner.last_binding())
