"""Helpers for the rewrites of ONNX Runtime's own operators, whose types and shapes onnx cannot infer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor
from onnxtrt.ir.passes import Accuracy, Context, Kind, Pass, Replacement, Rule, graph_pass, output_names, rewrite
from onnxtrt.ir.shapes import infer

_rules: dict[str, Rule] = {}


def microsoft(*names: str) -> tuple[str, ...]:
    return tuple(f"com.microsoft.{name}" for name in names)


def fused(*operators: str, accuracy: Accuracy = "rounding") -> Callable[[Rule], Pass]:
    """Like `rewrite`, always applied, for a rule that may leave out the optional outputs that it cannot make."""

    def decorate(rule: Rule) -> Pass:
        @functools.wraps(rule)
        def checked(node: Node, op: Emitter) -> Replacement:
            if (results := rule(node, op)) is not None:
                made = _by_name(node, results)
                for tensor in node.outputs:
                    if (
                        tensor.name
                        and tensor.name not in made
                        and (tensor.outputs or tensor.name in output_names(op.context.graph))
                    ):
                        raise Decline(f"its optional output '{tensor.name}' is used")
            return results

        _rules.update(dict.fromkeys(operators, rule))
        return rewrite(*operators, kind=Kind.ALWAYS, accuracy=accuracy)(checked)

    return decorate


@graph_pass(kind=Kind.ALWAYS)
def infer_through_fused(context: Context) -> int:
    """Finds the types and shapes behind ONNX Runtime's own operators, from a trial of each one's rewrite.

    Without it every layer of a model would have to wait a round for the one before it. It changes no node.
    """
    if any(map(_is_unknown, context.find(*_rules))):
        _infer(context, context.graph)
    return 0


def optional_add(op: Emitter, x: Tensor, *others: Tensor | None) -> Tensor:
    return functools.reduce(op.Add, [other for other in others if other is not None], x)


def decline_others(node: Node, attributes: Container[str], inputs: int) -> None:
    """Decline unknown attributes and inputs, since these operators gain features without a new version number."""
    for name, value in node.attrs.items():
        if name not in attributes and value not in (0, "", "NONE"):
            raise Decline(f"its attribute {name} has no rewrite")
    for tensor in node.inputs[inputs:]:
        if tensor.name:
            raise Decline(f"its optional input '{tensor.name}' has no rewrite")


def _infer(context: Context, graph: Graph) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            _infer(context, body)
        if _is_unknown(node) and node.operator in _rules:
            _try(node, Emitter(context, node))
        if _is_unknown(node):
            infer(node, context.graph)


def _try(node: Node, op: Emitter) -> None:
    with contextlib.suppress(Decline):
        made = _by_name(node, _rules[node.operator](node, op))
        for old in node.outputs:
            if (new := made.get(old.name)) is not None:
                old.dtype = new.dtype if old.dtype is None else old.dtype
                old.shape = new.shape if old.shape is None else old.shape
    for new in op.nodes:
        new.detach()


def _by_name(node: Node, results: Replacement) -> dict[str, Tensor]:
    listed = [results] if isinstance(results, Tensor) else results or []
    return {old.name: new for old, new in zip(node.outputs, listed, strict=False) if old.name and new is not None}


def _is_unknown(node: Node) -> bool:
    return any(tensor.name and (tensor.dtype is None or tensor.shape is None) for tensor in node.outputs)
