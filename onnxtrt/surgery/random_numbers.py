"""Giving random operators fixed numbers, so that two forms of one network can be compared.

A node's numbers follow from its name before any `~`, which surgery and precision keep, and from the element's place.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
import onnx

from onnxtrt.core.network import Network, all_nodes, model_nodes
from onnxtrt.core.program import State
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import RANDOM_OPERATORS, Node, Tensor, type_attribute
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.reference.flow import tainted
from onnxtrt.surgery import operate
from onnxtrt.surgery.numeric.sampling import sample_classes
from onnxtrt.surgery.structure import functions, opset

_SIZED_BY_VALUES = {"Compress", "NonMaxSuppression", "NonZero", "Range", "Unique"}
_TABLE = 1021  # a prime, so that rows of a usual width do not repeat
_GRID = 256  # uniform numbers are midpoints of this many cells: exact in fp16, and never on a round threshold


def pin_random_numbers(network: Network) -> Network:
    """The network with plain operators in place of its random ones, or the same object if it has none."""
    nodes = model_nodes(network.model)
    if not any(map(_may_be_random, nodes)):
        return network

    pinning = rewrite(*RANDOM_OPERATORS, "Dropout", kind=Kind.ALWAYS)(_pin)
    outcome = operate(network, [opset.raise_opset, functions.inline_local_functions, pinning])
    return outcome.network if any(done.name == pinning.name for done in outcome.rewrites) else network


def random_outputs(pinned: Network, state: Sequence[State] = ()) -> list[str]:
    """The outputs of a network from `pin_random_numbers` that depend on random numbers, also by way of this `state`."""
    random = _random_tensors(pinned)
    while fresh := [item.input for item in state if item.output in random and item.input not in random]:
        random |= tainted(pinned, fresh, by_value=True)
    return [name for name in pinned.output_names if name in random]


def has_random_shapes(pinned: Network) -> bool:
    random = _random_tensors(pinned)
    return any(node.op_type in _SIZED_BY_VALUES and not random.isdisjoint(node.input) for node in pinned.nodes)


def _random_tensors(pinned: Network) -> set[str]:
    sources = [name for node in pinned.nodes if any(map(_is_lookup, all_nodes([node]))) for name in node.output]
    return tainted(pinned, sources, by_value=True) if sources else set()


def _may_be_random(node: onnx.NodeProto) -> bool:
    return node.op_type in RANDOM_OPERATORS or (node.op_type == "Dropout" and len(node.input) > 2)


def _is_lookup(node: onnx.NodeProto) -> bool:
    return node.name.endswith("~pinned")


def _pin(node: Node, op: Emitter) -> Replacement:
    """Replaces a random operator by fixed numbers."""
    if node.op == "Dropout":
        return _dropout(node, op)
    if node.op == "Multinomial":
        logits = op.cast(node.inputs[0], np.float32)
        shape = op.vector([op.Shape(logits, start=0, end=1), node.attrs.get("sample_size", 1), 1])
        return sample_classes(node, op, logits, _fixed_numbers(node, op, shape))
    like = node.input(0)
    shape = op.const(node.attrs["shape"], np.int64) if like is None else op.Shape(like)
    values = _fixed_numbers(node, op, shape)
    if node.op == "Bernoulli":
        values = op.Less(values, op.Cast(like, to=np.dtype(np.float32)))
    if "dtype" in node.attrs:
        return op.Cast(values, to=type_attribute(node, "dtype"))
    if like is None:
        return values
    return op.CastLike(values, like) if like.dtype is None else op.Cast(values, to=like.dtype)


def _dropout(node: Node, op: Emitter) -> Replacement:
    data, training = node.inputs[0], node.input(2)
    if training is None or not np.any(getattr(training, "values", True)):
        return None
    wanted = op.const(0.5, np.float32) if node.input(1) is None else op.Cast(node.input(1), to=np.dtype(np.float32))
    ratio = op.Mul(wanted, op.Cast(training, to=np.dtype(np.float32)))
    kept = op.Greater(_fixed_numbers(node, op, op.Shape(data)), ratio)
    factor = op.Div(op.Cast(kept, to=np.dtype(np.float32)), op.Sub(np.float32(1), ratio))
    factor = op.CastLike(factor, data) if data.dtype is None else op.Cast(factor, to=data.dtype)
    return [op.Mul(data, factor), kept]


def _fixed_numbers(node: Node, op: Emitter, shape: Tensor) -> Tensor:
    """float32, from the node's own distribution or else uniform between 0 and 1."""
    rng = np.random.default_rng(zlib.crc32(node.name.split("~")[0].encode()))
    if "Normal" in node.op:
        table = node.attrs.get("mean", 0.0) + node.attrs.get("scale", 1.0) * rng.standard_normal(_TABLE)
    else:
        low, high = node.attrs.get("low", 0.0), node.attrs.get("high", 1.0)
        table = low + (high - low) * (rng.integers(0, _GRID, _TABLE) + 0.5) / _GRID
    count = op.ReduceProd(op.Concat(shape, np.ones(1, np.int64), axis=0), keepdims=0)
    places = op.Range(np.int64(0), count, np.int64(1))
    wrapped = op.Sub(places, op.Mul(op.Div(places, np.int64(_TABLE)), np.int64(_TABLE)))
    flat = op.Gather(table.astype(np.float32), wrapped)
    op.nodes[-1].name += "~pinned"
    return op.Reshape(flat, shape, allowzero=1)
