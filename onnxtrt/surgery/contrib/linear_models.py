"""The linear models of ai.onnx.ml."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite

_TRANSFORMS = {"NONE": "Identity", "SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid"}


@rewrite("ai.onnx.ml.LinearRegressor", kind=Kind.ALWAYS, accuracy="rounding")
def expand_linear_regressor(node: Node, op: Emitter) -> Replacement:
    """Writes LinearRegressor as Gemm."""
    targets = node.attrs.get("targets", 1)
    return _transform(node, op, _scores(node, op, targets), targets)


@rewrite("ai.onnx.ml.LinearClassifier", kind=Kind.ALWAYS, accuracy="rounding")
def expand_linear_classifier(node: Node, op: Emitter) -> Replacement:
    """Writes a LinearClassifier with integer labels as Gemm, ArgMax, Gather and its transform of the scores."""
    if not (labels := node.attrs.get("classlabels_ints")):
        raise Decline("TensorRT has no strings")
    if len(node.attrs.get("intercepts", ())) != len(labels) or len(labels) < 2:
        raise Decline("it does not have a row of weights for each of several classes")
    scores = _scores(node, op, len(labels))
    best = op.Gather(np.array(labels, np.int64), op.ArgMax(scores, axis=1, keepdims=0))
    return [best, _transform(node, op, scores, len(labels))]


def _scores(node: Node, op: Emitter, count: int) -> Tensor:
    x = op.cast(node.inputs[0], np.float32)
    weights = np.array(node.attrs["coefficients"], np.float32).reshape(count, -1)
    return op.Gemm(op.Unsqueeze(x, [0]) if op.rank(x) == 1 else x, weights, node.attrs.get("intercepts"), transB=1)


def _transform(node: Node, op: Emitter, scores: Tensor, count: int) -> Tensor:
    name = node.attrs.get("post_transform", "NONE")
    if name not in _TRANSFORMS or (count == 1 and name != "NONE"):
        raise Decline(f"the transform {name} of {count} score(s) has no rewrite")
    return op.node(_TRANSFORMS[name], scores)
