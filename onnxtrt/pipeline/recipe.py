"""A recipe holds every decision about how a graph becomes engines. Each function here returns a new one."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence

import onnx

from onnxtrt import precision, surgery
from onnxtrt.core.network import Network
from onnxtrt.core.program import carried_outputs
from onnxtrt.ir.passes import Kind, Pass
from onnxtrt.partition import Partition
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.pipeline.task import Task
from onnxtrt.report.data import RewriteInfo, merged_rewrites
from onnxtrt.surgery.hot_layers import Win
from onnxtrt.surgery.indexing.guards import guard_for

_REWRITE_ROUNDS = 40  # of offering refused nodes to the rewrites


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """`tensor_info` describes the repaired graph, before its precision is lowered. `rewrites` are those that made it.

    `outside` and `full_precision` give, by node name, the reason why a node is not in TensorRT or must stay in fp32.
    `assignment` is the precision of each node. If it is None, a build chooses one for the requested precision.
    `rounds` counts the times that refused nodes were rewritten, and `offered` has those nodes, with the reasons.
    `steps` has the passes, and the nodes offered to them, that led here from the `repaired` graph.
    """

    tensor_info: TensorInfo
    rewrites: Sequence[RewriteInfo] = ()
    outside: Mapping[str, str] = dataclasses.field(default_factory=dict)
    full_precision: Mapping[str, str] = dataclasses.field(default_factory=dict)
    assignment: precision.Assignment | None = None
    rounds: int = 0
    offered: Mapping[str, str] = dataclasses.field(default_factory=dict)
    steps: Sequence[tuple[Sequence[Pass], Collection[str]]] = ()

    @property
    def network(self) -> Network:
        return self.tensor_info.network

    @property
    def is_rewritten_for_speed(self) -> bool:
        return any(entry.kind == Kind.FOR_SPEED.value for entry in self.rewrites)

    @property
    def nodes_outside(self) -> list[onnx.NodeProto]:
        return [node for node in self.network.nodes if node.name in self.outside]

    def partition(self) -> Partition:
        """At the model's own precision."""
        return Partition(self.tensor_info, self.outside)

    def assigning(self, assignment: precision.Assignment | None) -> Recipe:
        return dataclasses.replace(self, assignment=assignment)


@dataclasses.dataclass(frozen=True, eq=False)
class Decisions:
    """A recipe without its graph, for the same graph with other weights."""

    steps: Sequence[tuple[Sequence[Pass], Collection[str]]]
    outside: Mapping[str, str]
    full_precision: Mapping[str, str]
    assignment: precision.Assignment | None
    kernels: Sequence[Win] = ()
    compiled: Mapping[Hashable, bytes] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, recipe: Recipe) -> Decisions:
        return cls(recipe.steps, recipe.outside, recipe.full_precision, recipe.assignment)

    def repeated(self, task: Task) -> Recipe:
        recipe = repaired(task)
        for passes, rejected in self.steps:
            recipe = operated(task, recipe, passes, rejected)[0]
        return dataclasses.replace(
            recipe, outside=self.outside, full_precision=self.full_precision, assignment=self.assignment
        )


def repaired(task: Task) -> Recipe:
    """The first recipe: the rewrites that always apply, and the guards on indices."""
    part = task.part
    with task.job.step("surgery"):
        named = surgery.operate(part.network, []).network  # this puts the nodes in order and names them
    recipe = operated(task, Recipe(task.tensor_info(named)), surgery.repairs())[0]
    recipe = operated(task, recipe, [guard_for(part.network, carried_outputs(part.state, part.convention))])[0]
    return dataclasses.replace(recipe, steps=())


def with_passes(task: Task, recipe: Recipe, passes: Sequence[Pass]) -> Recipe:
    """The recipe with these passes applied as well; the same object if none of them finds anything to do."""
    result, outcome = operated(task, recipe, [*surgery.repairs(), *passes])
    return result if outcome.rewrites else recipe


def rewritten(task: Task, recipe: Recipe, names: Collection[str]) -> tuple[Recipe, Mapping[str, str]]:
    """Offer these nodes to the rewrites. If none takes one: the same recipe, and the reasons why they declined."""
    if not names or recipe.rounds >= _REWRITE_ROUNDS:
        return recipe, {}
    result, outcome = operated(task, recipe, surgery.repairs(), set(names))
    if not any(entry.kind == Kind.WHEN_REJECTED.value for entry in outcome.rewrites):
        return recipe, outcome.declined
    return dataclasses.replace(result, rounds=recipe.rounds + 1), {}


def rejecting(task: Task, recipe: Recipe, reasons: Mapping[str, str]) -> Recipe:
    """Rewrite these nodes if any rewrite takes them, or else leave them outside TensorRT."""
    result, declined = rewritten(task, recipe, reasons)
    if result is not recipe:
        return dataclasses.replace(result, offered={**recipe.offered, **reasons})
    full = {name: f"{why.rstrip('.')}; {declined[name]}" if name in declined else why for name, why in reasons.items()}
    return dataclasses.replace(recipe, outside={**recipe.outside, **full})


def not_rewritten(task: Task, recipe: Recipe) -> Recipe:
    """The first recipe, with the nodes that were refused outside TensorRT. No refused node of it is rewritten."""
    return dataclasses.replace(repaired(task), outside={**recipe.offered, **recipe.outside}, rounds=_REWRITE_ROUNDS)


def operated(
    task: Task, recipe: Recipe, passes: Sequence[Pass], rejected: Collection[str] = ()
) -> tuple[Recipe, surgery.Outcome]:
    """An assignment of precisions names the old graph's nodes, so it is dropped."""
    with task.job.step("surgery"):
        outcome = surgery.operate(
            recipe.network, passes, rejected=rejected, bounds=recipe.tensor_info.bounds, faults=task.job.known_faults
        )
    rewrites = merged_rewrites([*recipe.rewrites, *outcome.rewrites])
    tensor_info, steps = task.tensor_info(outcome.network), [*recipe.steps, (passes, rejected)]
    return dataclasses.replace(
        recipe, tensor_info=tensor_info, rewrites=rewrites, assignment=None, steps=steps
    ), outcome
