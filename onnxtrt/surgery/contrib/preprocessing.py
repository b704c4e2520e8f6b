"""The numeric preprocessing operators that scikit-learn's converters write."""

from __future__ import annotations

import math

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.contrib.fused import fused, microsoft
from onnxtrt.surgery.indexing.idioms import check_budget

_MOST_KEYS = 4096  # each element is compared with every key


@rewrite("ai.onnx.ml.ArrayFeatureExtractor", kind=Kind.ALWAYS)
def expand_feature_extractor(node: Node, op: Emitter) -> Replacement:
    """Writes ArrayFeatureExtractor as a Gather along the last axis."""
    x, indices = node.inputs
    if op.dtype(x).kind == "O":
        raise Decline("TensorRT has no strings")
    return op.Gather(x, op.Reshape(indices, [1, -1] if op.rank(x) == 1 else [-1]), axis=-1)


@rewrite("ai.onnx.ml.Scaler", "ai.onnx.ml.Normalizer", "ai.onnx.ml.Binarizer", kind=Kind.ALWAYS, accuracy="rounding")
def expand_scaling(node: Node, op: Emitter) -> Replacement:
    """Writes Scaler, Normalizer and Binarizer as arithmetic."""
    x = op.cast(node.inputs[0], np.float32)
    if node.op == "Binarizer":
        return op.cast(op.Greater(x, node.attrs.get("threshold", 0.0)), op.dtype(node.inputs[0]))
    if node.op == "Scaler":
        return op.Mul(op.Sub(x, node.attrs.get("offset", 0.0)), node.attrs.get("scale", 1.0))
    norm = op.node({"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}[node.attrs.get("norm", "MAX")], x, [-1])
    return op.Div(x, op.Where(op.Equal(norm, 0), 1, norm))


@rewrite("ai.onnx.ml.Imputer", kind=Kind.ALWAYS)
def expand_imputer(node: Node, op: Emitter) -> Replacement:
    """Writes Imputer as Where."""
    x = node.inputs[0]
    kind = "float" if op.dtype(x).kind == "f" else "int64"
    missing = node.attrs.get(f"replaced_value_{kind}", 0)
    found = op.IsNaN(x) if math.isnan(missing) else op.Equal(x, missing)
    return op.Where(found, node.attrs[f"imputed_value_{kind}s"], x)


@rewrite("ai.onnx.ml.LabelEncoder", kind=Kind.ALWAYS)
def expand_label_encoder(node: Node, op: Emitter) -> Replacement:
    """Writes a LabelEncoder from numbers to numbers as a comparison with every key, and a Gather."""
    keys, values = _numbers(node, "keys"), _numbers(node, "values")
    if len(keys) > _MOST_KEYS or np.isnan(keys).any() or len(np.unique(keys)) < len(keys):
        raise Decline(f"its keys are not up to {_MOST_KEYS} different numbers")
    default = node.attrs.get("default_float", -0.0) if values.dtype.kind == "f" else node.attrs.get("default_int64", -1)
    default = np.asarray(node.attrs.get("default_tensor", default), values.dtype).reshape(1)
    matches = op.Equal(op.Unsqueeze(node.inputs[0], [-1]), keys)
    places = op.ReduceMax(op.Where(matches, np.arange(1, len(keys) + 1, dtype=np.int32), 0), [-1], keepdims=0)
    return op.Gather(np.concatenate([default, values]), places)


@rewrite("ai.onnx.ml.OneHotEncoder", kind=Kind.ALWAYS)
def expand_one_hot_encoder(node: Node, op: Emitter) -> Replacement:
    """Writes a OneHotEncoder of numbers as a comparison with every category."""
    categories = _numbers(node, "cats")
    if not node.attrs.get("zeros", 1) or len(np.unique(categories)) < len(categories):
        raise Decline("it must refuse an unknown category, or lists one twice")
    return op.cast(op.Equal(op.Unsqueeze(op.cast(node.inputs[0], np.int64), [-1]), categories), np.float32)


@rewrite("ai.onnx.ml.FeatureVectorizer", kind=Kind.ALWAYS)
def expand_feature_vectorizer(node: Node, op: Emitter) -> Replacement:
    """Writes FeatureVectorizer as a Concat of rows, each cut or padded to its stated width."""
    parts = []
    for x, width in zip(node.inputs, node.attrs["inputdimensions"], strict=True):
        rows = op.Flatten(op.cast(x, np.float32), axis=int(op.rank(x) > 1))
        parts.append(op.Pad(rows, [0, 0, 0, op.size("Sub", width, op.dim(rows, 1))]))
    return op.Concat(*parts, axis=1)


@fused(*microsoft("CDist"))
def expand_distances(node: Node, op: Emitter) -> Replacement:
    """Writes CDist, which nearest neighbours and Gaussian processes use, as a sum of squared differences.

    The shorter way, from squares and a matrix product, loses the distance of close points to TF32.
    """
    a, b = node.inputs
    if (metric := node.attrs.get("metric", "sqeuclidean")) not in ("euclidean", "sqeuclidean"):
        raise Decline(f"the metric {metric} has no rewrite")
    check_budget("the differences", op.largest(a)[0], *op.largest(b))
    squares = op.ReduceSumSquare(op.Sub(op.Unsqueeze(a, [1]), b), [2], keepdims=0)
    return op.Sqrt(squares) if metric == "euclidean" else squares


def _numbers(node: Node, what: str) -> np.ndarray:
    for suffix, dtype in (("int64s", np.int64), ("floats", np.float32), ("tensor", None)):
        if (values := node.attrs.get(f"{what}_{suffix}")) is not None and np.asarray(values).dtype.kind in "iuf":
            return np.asarray(values, dtype)
    raise Decline("TensorRT has no strings")
