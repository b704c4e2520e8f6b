"""Running a graph to learn the shapes of its inner tensors, without holding the tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import helper

from onnxtrt.core.network import Feed, Network, Shape
from onnxtrt.core.program import Call
from onnxtrt.reference.fast import open_fast_reference

_MEASURED = "onnxtrt.shape_of:"


class ShapeProbe:
    """`tensors` must not be sequences or optionals. `whole` names those whose values are wanted, of any type."""

    def __init__(
        self, network: Network, calls: Mapping[str, Call] | None, tensors: Sequence[str], whole: Sequence[str] = ()
    ) -> None:
        self._tensors, self._whole = tensors, whole
        probe, wanted = network.copy(), set(tensors)
        probe.model.graph.ClearField("node")
        for node in network.nodes:
            probe.model.graph.node.append(node)
            for name in filter(wanted.__contains__, node.output):
                like = node.input[0] if node.op_type == "QuantizeLinear" else name  # Shape takes no float8
                probe.model.graph.node.append(helper.make_node("Shape", [like], [_MEASURED + name]))
        self._reference = open_fast_reference(probe, calls, [*(_MEASURED + name for name in tensors), *whole])

    def run(self, feed: Feed) -> tuple[dict[str, Shape], Feed]:
        """The shapes of `tensors` and the values of `whole`. Raises ConversionError if the graph does not run."""
        results = self._reference.run(feed)
        shapes = {name: tuple(results[_MEASURED + name].tolist()) for name in self._tensors}
        return shapes, {name: results[name] for name in self._whole}
