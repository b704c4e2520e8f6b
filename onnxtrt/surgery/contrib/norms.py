"""ONNX Runtime's normalisations, with the sums and look-ups that it folds into them."""

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import fused, microsoft, optional_add
from onnxtrt.surgery.indexing.idioms import move_axis

_BERT_EPSILON = 1e-12


@fused(*microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def expand_skip_norm(node: Node, op: Emitter) -> Replacement:
    """Writes the Skip normalisations as Add, then LayerNormalization or a division by the root mean square."""
    x, skip, gamma = node.inputs[:3]
    epsilon, simplified = node.attrs.get("epsilon", _BERT_EPSILON), "Simplified" in node.op
    total = optional_add(op, x, skip, node.input(3 if simplified else 4))
    if simplified:
        return [_root_mean_square_norm(op, total, gamma, -1, epsilon), None, None, total]
    return [op.LayerNormalization(total, gamma, node.input(3), epsilon=epsilon), None, None, total]


@fused("SimplifiedLayerNormalization")
def expand_simplified_norm(node: Node, op: Emitter) -> Replacement:
    """Writes SimplifiedLayerNormalization, which ONNX Runtime puts in the standard domain, as `x / rms(x) * scale`."""
    x, scale = node.inputs
    return _root_mean_square_norm(op, x, scale, node.attrs.get("axis", -1), node.attrs.get("epsilon", 1e-5))


@fused(*microsoft("EmbedLayerNormalization"))
def expand_embedding_norm(node: Node, op: Emitter) -> Replacement:
    """Writes EmbedLayerNormalization as Gathers, their sum and LayerNormalization, and counts the mask's ones."""
    ids, segments, word_table, position_table, segment_table, gamma, beta, mask, positions = map(node.input, range(9))
    if positions is None:
        placed = op.Slice(position_table, [0], op.Shape(ids, start=1), [0])
    else:
        placed = op.Gather(position_table, positions)
    segmented = None if segments is None else op.Gather(segment_table, segments)
    total = optional_add(op, op.Gather(word_table, ids), placed, segmented)
    ones = op.Mul(ids, 0) if mask is None else op.cast(op.Equal(mask, 1), np.int32)
    y = op.LayerNormalization(total, gamma, beta, epsilon=node.attrs.get("epsilon", _BERT_EPSILON))
    return [y, op.ReduceSum(ones, [1], keepdims=0), total]


@fused(*microsoft("GroupNorm", "SkipGroupNorm"))
def expand_group_norm(node: Node, op: Emitter) -> Replacement:
    """Writes GroupNorm and SkipGroupNorm as InstanceNormalization over the groups, a scale, a shift and SiLU."""
    x, gamma, beta, skip, bias = map(node.input, range(5))
    dtype, groups, last = op.dtype(x), node.attrs["groups"], node.attrs.get("channels_last", 1)

    def per_channel(values: Tensor) -> Tensor:
        return op.cast(values if last else op.Unsqueeze(values, [-2, -1]), dtype)

    if skip is not None and op.rank(skip) == 2:
        skip = op.Unsqueeze(skip, [1, 2] if last else [2, 3])
    total = optional_add(op, x, skip, None if bias is None else per_channel(bias))
    planes = move_axis(op, total, -1, 1) if last else total
    ones, zeros, epsilon = np.ones(groups, dtype), np.zeros(groups, dtype), node.attrs.get("epsilon", 1e-5)
    y = op.InstanceNormalization(op.Reshape(planes, [0, groups, -1]), ones, zeros, epsilon=epsilon)
    y = op.Reshape(y, op.dims(planes))
    y = op.Add(op.Mul(move_axis(op, y, 1, -1) if last else y, per_channel(gamma)), per_channel(beta))
    return [op.Mul(y, op.Sigmoid(y)) if node.attrs.get("activation") else y, total]


def _root_mean_square_norm(op: Emitter, x: Tensor, scale: Tensor, axis: int, epsilon: float) -> Tensor:
    """The squares are taken in float32, as those of float16 overflow."""
    axes = list(range(axis if axis < 0 else axis - op.rank(x), 0))
    wide = x if op.dtype(x) == np.float64 else op.cast(x, np.float32)
    size = op.Sqrt(op.Add(op.ReduceMean(op.Mul(wide, wide), axes), epsilon))
    return op.Mul(op.cast(op.Div(wide, size), op.dtype(scale)), scale)
