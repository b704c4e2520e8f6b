"""ONNX Runtime's RotaryEmbedding, whose inputs come in another order than those of the standard's."""

from __future__ import annotations

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import decline_others, fused, microsoft
from onnxtrt.surgery.contrib.heads import merge_heads, split_heads, swap_heads
from onnxtrt.surgery.indexing.idioms import iota

_END = 2**31 - 1


@fused(*microsoft("RotaryEmbedding"))
def expand_rotary_embedding(node: Node, op: Emitter) -> Replacement:
    """Writes ONNX Runtime's RotaryEmbedding as a look-up of the angles and a rotation of each pair of features."""
    decline_others(node, ("interleaved", "num_heads", "rotary_embedding_dim", "scale"), inputs=4)
    if node.attrs.get("scale", 1) != 1:
        raise Decline("a scale other than 1 has no rewrite")
    x, places, cosines, sines = node.inputs
    if pairs := node.attrs.get("rotary_embedding_dim", 0) // 2:
        cosines, sines = (op.Slice(table, [0], [pairs], [1]) for table in (cosines, sines))
    if flat := op.rank(x) == 3:
        heads = node.attrs.get("num_heads")
        size = op.size("Mul", 2, op.dim(cosines, 1))
        x = split_heads(op, x, heads) if heads else swap_heads(op, op.Reshape(x, [0, 0, -1, size]))
    if op.rank(places) < 2:  # only the first token's
        places = op.Unsqueeze(op.Add(iota(op, op.dim(x, 2)), places), [0])
    y = rotate(op, x, places, cosines, sines, node.attrs.get("interleaved", 0))
    return merge_heads(op, y) if flat else y


def rotate(op: Emitter, x: Tensor, places: Tensor | None, cosines: Tensor, sines: Tensor, interleaved: int) -> Tensor:
    """`x` is in heads. `places` is [batch, token], or None if the tables have those axes already.

    Features that the tables do not cover stay as they are.
    """
    pairs = op.dim(cosines, -1)
    width = op.size("Mul", pairs, 2)
    cos, sin = (op.Unsqueeze(table if places is None else op.Gather(table, places), [1]) for table in (cosines, sines))
    if interleaved:
        a, b = (op.Slice(x, [start], [width], [3], [2]) for start in (0, 1))
    else:
        a, b = op.Slice(x, [0], [pairs], [3]), op.Slice(x, [pairs], [width], [3])
    parts = [op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(b, cos), op.Mul(a, sin))]
    if interleaved:
        parts = [op.Reshape(op.Concat(*(op.Unsqueeze(part, [4]) for part in parts), axis=4), [0, 0, 0, width])]
    if not (isinstance(width, int) and width == x.shape[3]):
        parts.append(op.Slice(x, [width], [_END], [3]))
    return op.Concat(*parts, axis=3) if len(parts) > 1 else parts[0]
