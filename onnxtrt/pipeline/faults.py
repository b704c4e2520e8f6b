"""Working around nodes that TensorRT builds but computes wrongly, at the least cost to the engines."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import onnx

from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.names import listed
from onnxtrt.core.segments import TENSORRT
from onnxtrt.partition import Partition
from onnxtrt.pipeline.engines import Build
from onnxtrt.pipeline.recipe import Recipe, rejecting, rewritten
from onnxtrt.pipeline.refusals import Forms
from onnxtrt.pipeline.task import Task
from onnxtrt.validating.locating.bisection import Located

_FEW = 8  # nodes; a fault that needs more lies in how they are fused, and cutting the engine ends that
_NAMES_SHOWN = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Workaround:
    recipe: Recipe
    description: str


class Workarounds:
    """Models repeat their layers, so the remedy for a fault that comes back is applied all through the graph."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._faulty_forms: set[Hashable] = set()
        self._has_cut = False

    def find(self, build: Build, located: Located, last_try: bool) -> Workaround | None:
        """A rewrite, or else a cut in the engine, or else fallback. None if the nodes are outside TensorRT already."""
        task, recipe = self._task, build.recipe
        if not (names := [name for name in located.nodes if name not in recipe.outside]):
            return None
        if found := self._rewrite(recipe, names):
            return found
        off = f"off by {located.first.error:.2g} of its scale"
        if not last_try and (cuts := self._cuts(build, names)):
            reasons = dict.fromkeys(cuts, f"cuts a subgraph that TensorRT computes wrongly as one engine ({off})")
            return Workaround(rejecting(task, recipe, reasons), f"the engine is cut at {listed(cuts, _NAMES_SHOWN)}")
        names = self._with_repeats(names, build.partition)
        reasons = dict.fromkeys(names, f"TensorRT builds it, but computes it wrongly ({off})")
        return Workaround(rejecting(task, recipe, reasons), f"{listed(names, _NAMES_SHOWN)} now outside TensorRT")

    def _rewrite(self, recipe: Recipe, names: Sequence[str]) -> Workaround | None:
        """A rewrite that takes a node gets the other nodes of that operator too, since that costs little."""
        result, _ = rewritten(self._task, recipe, set(names))
        if result is recipe:
            return None
        operators = {node.name: node.op_type for node in recipe.network.nodes}
        left = {node.name for node in result.network.nodes}
        taken = [name for name in names if name in operators and name not in left]
        faulty = {operators[name] for name in taken}
        result, _ = rewritten(self._task, result, {name for name in left if operators.get(name) in faulty})
        return Workaround(result, f"{listed(taken or names, _NAMES_SHOWN)} rewritten in other operators")

    def _cuts(self, build: Build, names: Sequence[str]) -> list[str]:
        """The middle of a long faulty subgraph; the second time, also at that spacing through the rest of the graph."""
        lasting = {node.name for node in build.recipe.network.nodes}  # not the casts that precision adds
        nodes = [node for node in engine_nodes(build.partition) if node.name in lasting]
        faulty = [index for index, node in enumerate(nodes) if node.name in names]
        if len(faulty) <= _FEW:
            return []
        middle = faulty[len(faulty) // 2]
        places = range(middle, len(nodes), middle - faulty[0]) if self._has_cut else [middle]
        self._has_cut = True
        light = [index for index, node in enumerate(nodes) if node.op_type not in MATRIX_OPERATORS] or faulty
        return list(dict.fromkeys(nodes[min(light, key=lambda index: abs(index - at))].name for at in places))

    def _with_repeats(self, names: Sequence[str], partition: Partition) -> list[str]:
        forms = Forms(partition)
        nodes = {node.name: forms.of(node) for node in engine_nodes(partition)}
        faulty = {nodes[name] for name in names if name in nodes}
        again = faulty & self._faulty_forms
        self._faulty_forms |= faulty
        return list(dict.fromkeys([*names, *(name for name, form in nodes.items() if form in again)]))


def engine_nodes(partition: Partition) -> list[onnx.NodeProto]:
    indices = sorted(index for backend, group in partition.groups if backend == TENSORRT for index in group)
    return [partition.schedule.nodes[index] for index in indices]
