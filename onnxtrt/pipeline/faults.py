"""Working around nodes that TensorRT builds but computes wrongly, at the least cost to the engines."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx

from onnxtrt.accuracy.locate import Located
from onnxtrt.arithmetic import MATRIX_OPERATORS
from onnxtrt.partition import TENSORRT, Partition
from onnxtrt.partition.refusals import Forms, names_in
from onnxtrt.pipeline.fitting import Fitter

_FEW = 8  # nodes; a fault that needs more lies in how they are fused, and cutting the engine ends that
_NAMES_SHOWN = 4
_FAILED_TO_RUN = "TensorRT cannot "


class Faults:
    """Models repeat their layers, so the remedy for a fault that comes back is applied all through the graph."""

    def __init__(self, fitter: Fitter) -> None:
        self._fitter = fitter
        self._forms: set[Hashable] = set()
        self._has_cut = False

    def work_around(self, located: Located, partition: Partition, last_try: bool) -> str | None:
        """Change the fitter and say how. None if the nodes are outside TensorRT already."""
        fitter = self._fitter
        names = [name for name in located.nodes if name not in fitter.outside]
        if not names:
            return None
        if rewritten := self._rewrite(names):
            return f"{_listed(rewritten)} rewritten in other operators"
        off = f"off by {located.first.error:.2g} of its scale"
        if not last_try and (cuts := self._cuts(names, partition)):
            fitter.reject(dict.fromkeys(cuts, f"cuts a stretch that TensorRT computes wrongly as one engine ({off})"))
            return f"the engine is cut at {_listed(cuts)}"
        names = self._with_repeats(names, partition)
        fitter.reject(dict.fromkeys(names, f"TensorRT builds it, but computes it wrongly ({off})"))
        return f"{_listed(names)} now in ONNX Runtime"

    def unrunnable(self, message: str, partition: Partition) -> bool:
        """Treat as refused the nodes that an engine names when it fails to run. False if it names none."""
        words = names_in(message.partition(_FAILED_TO_RUN)[2])
        # The message lists the node's operands too, which come before it in the graph.
        names = [node.name for node in _in_engines(partition) if node.name in words][-1:]
        if names:
            self._fitter.reject(dict.fromkeys(names, "TensorRT builds it, but fails to run it on some of the shapes"))
        return bool(names)

    def _rewrite(self, names: Sequence[str]) -> list[str]:
        """Those that a rewrite took. It gets the other nodes of their operators too, since that costs little."""
        fitter = self._fitter
        operators = {node.name: node.op_type for node in fitter.network.nodes}
        if fitter.rewrite(set(names)) is not None:
            return []
        left = {node.name for node in fitter.network.nodes}
        taken = [name for name in names if name in operators and name not in left]
        faulty = {operators[name] for name in taken}
        fitter.rewrite({name for name in left if operators.get(name) in faulty})
        return taken or list(names)

    def _cuts(self, names: Sequence[str], partition: Partition) -> list[str]:
        """The middle of a long stretch; the second time, also as often again in the rest of the graph."""
        lasting = {node.name for node in self._fitter.network.nodes}  # not the casts that precision adds
        nodes = [node for node in _in_engines(partition) if node.name in lasting]
        stretch = [index for index, node in enumerate(nodes) if node.name in names]
        if len(stretch) <= _FEW:
            return []
        middle = stretch[len(stretch) // 2]
        places = range(middle, len(nodes), middle - stretch[0]) if self._has_cut else [middle]
        self._has_cut = True
        light = [index for index, node in enumerate(nodes) if node.op_type not in MATRIX_OPERATORS] or stretch
        return list(dict.fromkeys(nodes[min(light, key=lambda index: abs(index - at))].name for at in places))

    def _with_repeats(self, names: Sequence[str], partition: Partition) -> list[str]:
        forms = Forms(partition)
        nodes = {node.name: forms.of(node) for node in _in_engines(partition)}
        faulty = {nodes[name] for name in names if name in nodes}
        again = faulty & self._forms
        self._forms |= faulty
        return list(dict.fromkeys([*names, *(name for name, form in nodes.items() if form in again)]))


def _in_engines(partition: Partition) -> list[onnx.NodeProto]:
    indices = sorted(index for backend, group in partition.groups if backend == TENSORRT for index in group)
    return [partition.schedule.nodes[index] for index in indices]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
