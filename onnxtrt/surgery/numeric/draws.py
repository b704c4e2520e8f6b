"""Bernoulli and Multinomial, which TensorRT lacks, from its uniform numbers."""

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, type_attribute
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import full, narrow


@rewrite("Bernoulli", kind=Kind.WHEN_REJECTED)
def expand_bernoulli(node: Node, op: Emitter) -> Replacement:
    """Write Bernoulli as a comparison with uniform draws.

    Bernoulli(p)  ->  RandomUniformLike(p) < p
    """
    chance = op.cast(node.inputs[0], np.float32)
    hits = op.Less(op.RandomUniformLike(chance, seed=node.attrs.get("seed")), chance)
    return op.cast(hits, type_attribute(node, "dtype") or op.dtype(node.inputs[0]))


@rewrite("Multinomial", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_multinomial(node: Node, op: Emitter) -> Replacement:
    """Write Multinomial as a count of the cumulative probabilities that lie below a uniform draw."""
    logits = op.cast(node.inputs[0], np.float32)
    edges = narrow(op, op.CumSum(op.Softmax(logits, axis=1), 1), 1, 0, -1)
    like = full(op, [op.dim(logits, 0), node.attrs.get("sample_size", 1), 1], 0, np.dtype(np.float32))
    below = op.Less(op.Unsqueeze(edges, [1]), op.RandomUniformLike(like, seed=node.attrs.get("seed")))
    dtype = type_attribute(node, "dtype") or np.int32
    return op.ReduceSum(op.cast(below, dtype), [2], keepdims=0)
