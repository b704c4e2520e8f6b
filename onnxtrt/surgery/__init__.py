"""ONNX to ONNX: the rewrites that make TensorRT take a graph, get it right, and run it fast."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import get_args

from onnxtrt.core.network import Network
from onnxtrt.errors import ConversionError, InputError, OnnxTrtError
from onnxtrt.ir.graph import prune
from onnxtrt.ir.passes import Accuracy, Bounds, Context, Kind, Pass, Rule, rewrite
from onnxtrt.ir.serde import to_graph, to_network
from onnxtrt.report.data import RewriteInfo
from onnxtrt.surgery.order import ORDER
from onnxtrt.surgery.structure import NORMALISE
from onnxtrt.tensorrt_api import Fault

_ROUNDS, _NORMALISING_ROUNDS = 12, 200
_user_passes: list[Pass] = []


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`declined` says, by node name, why a rewrite that applied did not fire."""

    network: Network
    rewrites: list[RewriteInfo]
    declined: dict[str, str]


def register_pass(*operators: str, kind: str = "always", accuracy: Accuracy = "exact") -> Callable[[Rule], Rule]:
    """Add a rewrite of your own, which is tried on the normalised graph before the built-in ones.

    The decorated function `(node, op)` is offered each node of `operators` (`"Relu"`, `"my.domain.Op"`). It builds
    the replacement with `op.Add(x, 1)` and the like and returns its outputs, or returns None to leave the node.
    `kind` is "always", "when rejected" or "for speed". Validation checks the result like any other.
    """
    kinds = [member.value for member in Kind]
    if accuracy not in get_args(Accuracy):
        raise InputError(f"the accuracy of a pass is one of {list(get_args(Accuracy))}, not {accuracy!r}.")
    if kind not in kinds or not all(isinstance(name, str) for name in operators):
        raise InputError(f"write @register_pass('Operator', kind=...), with a kind among {kinds}.")

    def decorate(rule: Rule) -> Rule:
        _user_passes.append(rewrite(*operators, kind=Kind(kind), accuracy=accuracy)(rule))
        return rule

    return decorate


def has_user_passes() -> bool:
    return bool(_user_passes)


def all_passes() -> list[Pass]:
    return [*NORMALISE, *_user_passes, *ORDER[len(NORMALISE) :]]


def repairs() -> list[Pass]:
    """Every pass but those for speed."""
    return [step for step in all_passes() if step.kind is not Kind.FOR_SPEED]


def operate(
    network: Network,
    passes: Sequence[Pass] | None = None,
    *,
    rejected: Container[str] = (),
    bounds: Bounds = lambda name: None,
    faults: Container[Fault] = (),
) -> Outcome:
    """Run `passes` (by default the repairs) in order, round after round, until none finds anything to do.

    Inputs and outputs keep their names and order. Their types may change to ones that TensorRT has, in which case
    the caller casts the values. Of the workarounds, only those for `faults` run.
    """
    context = Context(to_graph(network), rejected, bounds, faults)
    steps = [
        step
        for step in (repairs() if passes is None else passes)
        if (rejected or step.kind is not Kind.WHEN_REJECTED) and (step.fault is None or step.fault in faults)
    ]
    if context.graph.header.functions and any(step in _user_passes for step in steps):
        context.claimed = {operator for step in steps if step in _user_passes for operator in step.operators}
        _settle(steps, context)
        context.claimed = ()
    _settle(steps, context)
    return Outcome(to_network(context.graph), list(context.rewrites.values()), context.declined)


def _settle(steps: Sequence[Pass], context: Context) -> None:
    """In each round the normalising passes repeat until they are done, so that the others see a plain graph."""
    normalising = list(itertools.takewhile(NORMALISE.__contains__, steps))
    last_run: dict[Pass, int] = {}

    def sweep(group: Sequence[Pass]) -> bool:
        before = context.changes
        for step in group:
            if last_run.get(step) != context.changes:
                last_run[step] = context.changes
                _run(step, context)
        return context.changes > before

    rounds, fewest = 0, math.inf
    while rounds < _ROUNDS:
        for _ in range(_NORMALISING_ROUNDS):
            if not sweep(normalising):
                break
        if not sweep(steps[len(normalising) :]):
            break
        # A foreign node may have to wait for the types that the rewrite of the one before it brings.
        foreign = sum(bool(node.domain) for node in context.find())
        rounds, fewest = rounds + (foreign >= fewest), min(foreign, fewest)


def _run(step: Pass, context: Context) -> None:
    try:
        count = context.run(step)
    except OnnxTrtError:
        raise
    except Exception as error:
        advice = "Fix or remove it." if step in _user_passes else "Check the graph with onnx.checker, and report this."
        raise ConversionError(f"the rewrite {step.name} failed: {error!r}. {advice}") from error
    if count:
        prune(context.graph)
