"""Bernoulli and Multinomial, which TensorRT lacks, from its uniform numbers."""

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, type_attribute
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import full, narrow


@rewrite("Bernoulli", kind=Kind.WHEN_REJECTED)
def expand_bernoulli(node: Node, op: Emitter) -> Replacement:
    """Write Bernoulli as a comparison with uniform random numbers.

    Bernoulli(p)  ->  RandomUniformLike(p) < p
    """
    chance = op.cast(node.inputs[0], np.float32)
    hits = op.Less(op.RandomUniformLike(chance, seed=node.attrs.get("seed")), chance)
    return op.cast(hits, type_attribute(node, "dtype") or op.dtype(node.inputs[0]))


@rewrite("Multinomial", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_multinomial(node: Node, op: Emitter) -> Replacement:
    """Write Multinomial as a count of the cumulative probabilities that lie below a uniform random number."""
    logits = op.cast(node.inputs[0], np.float32)
    like = full(op, [op.dim(logits, 0), node.attrs.get("sample_size", 1), 1], 0, np.dtype(np.float32))
    return sample_classes(node, op, logits, op.RandomUniformLike(like, seed=node.attrs.get("seed")))


def sample_classes(node: Node, op: Emitter, logits: Tensor, uniform: Tensor) -> Tensor:
    """The result of a Multinomial node, given uniform random numbers of shape [batch, samples, 1]."""
    cumulative = narrow(op, op.CumSum(op.Softmax(logits, axis=1), 1), 1, 0, -1)
    below = op.Less(op.Unsqueeze(cumulative, [1]), uniform)
    return op.ReduceSum(op.cast(below, type_attribute(node, "dtype") or np.int32), [2], keepdims=0)
