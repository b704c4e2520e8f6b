"""Whether the server may join different clients' requests into one batch."""

from __future__ import annotations

from onnxtrt.core.lookups import OUTSIDE
from onnxtrt.core.signature import Signature
from onnxtrt.ir.graph import Node, producer, reads
from onnxtrt.ir.padding import RULES
from onnxtrt.ir.padding.flow import Analysed, Flow
from onnxtrt.ir.padding.intervals import LARGE


def why_not_batched(known: Analysed, signature: Signature) -> str | None:
    """None if each row of the results depends on that row of the inputs alone, wherever it lies in the batch."""
    graph = known.graph
    firsts = {tensor.shape[0] if tensor.shape else None for tensor in graph.inputs}
    if len(firsts) != 1 or not isinstance(batch := firsts.pop(), str):
        return "the inputs do not all begin with one dynamic dimension"
    if any(spec.low[0] > 1 for spec in signature.inputs):
        return "the range of the first dimension does not begin at 1"
    symbols = {spec.symbols[0] for spec in signature.inputs}
    if any(symbol and symbol in condition for symbol in symbols for condition in signature.conditions):
        return "the model has a condition on the size of the batch"
    # A count of bad indices covers the whole batch, but it changes a result only in a call that fails.
    counts = {tensor.name for node in graph.nodes for tensor in node.outputs if OUTSIDE in tensor.name}
    anything = {tensor.name: (0, 1) if tensor.dtype == bool else (-LARGE, LARGE) for tensor in graph.inputs}
    flow = Flow(known, batch, anything, {}, counts)
    if failure := flow.run(RULES):
        return f"{_named(failure.node)} {failure.error}"
    for tensor in (*graph.inputs, *graph.outputs):
        if flow.growing_axes(tensor) != [0]:
            return f"'{tensor.name}' does not have one row for each row of the batch"
    causes: dict[str, Node] = {}
    for node in graph.nodes:
        if node.outputs[0].name not in counts and (cause := _tells_rows_apart(node, flow, causes)):
            causes |= dict.fromkeys((tensor.name for tensor in node.outputs if tensor.name), cause)
    cause = next((causes[tensor.name] for tensor in graph.outputs if tensor.name in causes), None)
    return cause and f"{_named(cause)} depends on a row's place in the batch, or on other rows"


def _tells_rows_apart(node: Node, flow: Flow, causes: dict[str, Node]) -> Node | None:
    """The node through which this one's results depend on a row's place, if they do."""
    result, operands = node.outputs[0], reads(node)
    if node.operator in ("Shape", "Size"):
        return None
    if (formula := flow.positions.of(result)) is not None:
        return node if any(flow.grows(flow.dims(result)[axis]) for axis in formula.steps) else None
    if node in flow.along:
        if node.operator not in ("Gather", "GatherND") or not flow.growing_axes(node.inputs[1]):
            return node
        # The sweep has shown that the indices into the batch leave each row where it is.
        joined = producer(node.inputs[1], "Concat") if node.operator == "GatherND" else None
        others = [
            part for axis, part in enumerate(joined.inputs if joined else ()) if axis not in flow[operands[0]].axes
        ]
        operands = [node.inputs[0], *others]
    return next((causes[tensor.name] for tensor in operands if tensor.name in causes), None)


def _named(node: Node) -> str:
    return f"{node.operator} '{node.name}'{node.origin.place}"
