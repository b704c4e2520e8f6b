"""The pass mechanism: what a pass is, how a rewrite of one node becomes one, and how its work is recorded."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Literal, TypeAlias

from onnxtrt.core.network import Shape
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, graphs, walk
from onnxtrt.ir.serde import merged
from onnxtrt.report.data import NodeNote, RewriteInfo
from onnxtrt.tensorrt_api import Fault

Accuracy = Literal["exact", "rounding", "approximate"]
Replacement: TypeAlias = Tensor | Sequence[Tensor | None] | None
Rule = Callable[[Node, Emitter], Replacement]
Bounds = Callable[[str], tuple[Shape, Shape] | None]

_NODES_LISTED = 20


class Kind(enum.Enum):
    ALWAYS = "always"  # clean-up, and what TensorRT is known to get wrong
    WHEN_REJECTED = "when rejected"  # so that a native kernel wins where there is one
    FOR_SPEED = "for speed"


@dataclasses.dataclass(frozen=True)
class Pass:
    """`apply` changes `context.graph` and returns how many changes it made. `summary` is its line in the docs.

    A pass with a `fault` is a workaround, and runs only for the releases and cards that have that fault.
    """

    name: str
    summary: str
    kind: Kind
    accuracy: Accuracy
    operators: tuple[str, ...]
    apply: Callable[[Context], int]
    fault: Fault | None = None


@dataclasses.dataclass
class Context:
    """One run of surgery.

    `rejected` names the nodes that the builder refused. `bounds` gives a tensor's smallest and largest shape, or None
    if they are not known. `declined` collects, by node name, why rewrites that applied did not fire. `claimed` has
    the operators that users' passes are for. `changes` counts what all passes have done, and `copied` the nodes that
    unrolling has made. `faults` are those of the release and the card that the graph is meant for.
    """

    graph: Graph
    rejected: Container[str] = ()
    bounds: Bounds = lambda name: None
    faults: Container[Fault] = ()
    current: Pass | None = None
    rewrites: dict[str, RewriteInfo] = dataclasses.field(default_factory=dict)
    declined: dict[str, str] = dataclasses.field(default_factory=dict)
    claimed: Container[str] = ()
    changes: int = 0
    copied: int = 0
    _index: dict[str, list[Node]] | None = None

    def run(self, step: Pass) -> int:
        self.current = step
        if count := step.apply(self):
            self._entry().count += count
            self.changes += count
            self._index = None
        return count

    def find(self, *operators: str) -> list[Node]:
        """The nodes of these operators (or of all) in any body, as the current pass found them or a rule left them."""
        if self._index is None:
            self._index = {}
            for node in walk(self.graph):
                self._index.setdefault(node.operator, []).append(node)
        return [node for operator in operators or self._index for node in self._index.get(operator, ())]

    def changed(self, node: Node) -> None:
        """List a node among those that the current pass changed."""
        if len(listed := self._entry().nodes) < _NODES_LISTED:
            listed.append(NodeNote(node.name, node.operator, node.origin.module, node.origin.source))

    def note(self, text: str) -> None:
        """Tell the user something about the current pass's work, such as a value that did not fit."""
        if text not in (notes := self._entry().notes):
            notes.append(text)

    def apply_rule(self, rule: Rule, applies: Callable[[Node], bool], within: Graph | None = None) -> int:
        """Offer `rule` each node that `applies` to, in order, in the main graph (or `within`) and in every body."""
        root = self.graph if within is None else within
        pinned = output_names(root)
        count = 0
        for body in graphs(root):
            nodes: list[Node] = []
            for node in body.nodes:
                new = self._attempt(rule, node, pinned) if applies(node) else None
                nodes += [node] if new is None else new
                count += new is not None
            body.nodes = nodes
        if count:
            self._index = None
        return count

    def _attempt(self, rule: Rule, node: Node, pinned: Container[str]) -> list[Node] | None:
        op = Emitter(self, node)
        try:
            results = rule(node, op)
        except Decline as reason:
            assert self.current is not None
            self.declined[node.name] = f"{self.current.name} declined: {reason}"
            results = None
        if results is None:
            for new in op.nodes:
                new.detach()
            return None
        self.changed(node)
        _substitute(node, [results] if isinstance(results, Tensor) else list(results), op, pinned)
        return op.nodes

    def _entry(self) -> RewriteInfo:
        step = self.current
        assert step is not None
        if step.name not in self.rewrites:
            self.rewrites[step.name] = RewriteInfo(step.name, step.kind.value, step.accuracy, step.summary)
        return self.rewrites[step.name]


def rewrite(
    *operators: str, kind: Kind, accuracy: Accuracy = "exact", fault: Fault | None = None
) -> Callable[[Rule], Pass]:
    """Make a pass of a function `(node, op)` that is offered each node of these operators (every node, if none).

    It returns what replaces the node's outputs (None for one that is not used), returns None to leave the node, or
    raises Decline. It changes no existing node: those that lose their last consumer are removed afterwards. The first
    paragraph of its docstring is its summary.
    """

    def decorate(rule: Rule) -> Pass:
        def apply(context: Context) -> int:
            nodes = context.find(*operators)
            wanted = {node for node in nodes if kind is not Kind.WHEN_REJECTED or node.name in context.rejected}
            return context.apply_rule(rule, wanted.__contains__) if wanted else 0

        return Pass(rule.__name__, _summary(rule), kind, accuracy, operators, apply, fault)

    return decorate


def graph_pass(*operators: str, kind: Kind, accuracy: Accuracy = "exact") -> Callable[[Callable[[Context], int]], Pass]:
    """Make a pass of a function on the whole graph. It keeps the nodes in order. `operators` is for the docs."""
    return lambda apply: Pass(apply.__name__, _summary(apply), kind, accuracy, operators, apply)


def output_names(graph: Graph) -> set[str]:
    """The outputs of the graph and of its bodies: tensors that are in use even though no node may read them."""
    return {tensor.name for body in graphs(graph) for tensor in body.outputs}


def rewire(old: Tensor, new: Tensor) -> None:
    """Make every node that reads `old` read `new`."""
    for consumer, count in Counter(old.outputs).items():
        for index in consumer.places(old, count):
            consumer.inputs[index] = new


def _summary(function: Callable[..., object]) -> str:
    return " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())


def _substitute(node: Node, results: list[Tensor | None], op: Emitter, pinned: Container[str]) -> None:
    """Where a new node makes a result, it takes over the old tensor, so that names mean the same before and after."""
    olds = list(node.outputs)
    node.outputs.clear()
    fresh = {tensor.name for new in op.nodes for tensor in new.outputs}
    adopted: dict[str, Tensor] = {}
    for index, old in enumerate(olds):
        new = results[index] if index < len(results) else None
        if new is None or not old.name:
            if old.name and (old.outputs or old.name in pinned):
                raise ValueError(f"the rewrite of '{node.name}' gave nothing for its output '{old.name}'")
            continue
        new = adopted.get(new.name, new)
        if new.name not in fresh and old.name in pinned:
            new = op.Identity(new)
            fresh.add(new.name)
        if new.name in fresh:
            adopted[new.name] = op.assign(old, new)
            old.dtype = old.dtype if old.dtype is not None else new.dtype
            old.shape = merged(old.shape, new.shape)
            rewire(new, old)
        else:
            rewire(old, new)
    node.detach()
