"""`y[mask] = f(x[mask])` and `f(x[mask]).sum()` without NonZero, whose size depends on the data."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import clamp, place, reshape, same_size, treats_elements_alone

_DEEPEST = 100


@rewrite("ScatterND", kind=Kind.ALWAYS)
def replace_masked_update(node: Node, op: Emitter) -> Replacement:
    """Turn an update through NonZero into a Where, whose sizes do not depend on the data.

    at = Transpose(NonZero(mask)); ScatterND(y, at, f(GatherND(x, at)))  ->  Where(mask, f(x), y)

    `f` is applied to every row, as far as it treats each by itself. Values that come from elsewhere, as in
    `masked_scatter`, are put in their rows by a running count of the mask. TensorRT-RTX has no NonZero.
    """
    data, indices, updates = node.inputs
    mask = _mask_of(indices)
    if mask is None or node.attrs.get("reduction", "none") != "none":
        return None
    if not _covers(op, mask, data):
        raise Decline("its mask is smaller than the tensor that it updates")
    mask, updates = _unflatten(op, data, mask, updates)
    rows = _Rows(op, mask)
    flat = rows.flatten(data)
    new = rows.spread(_without_prefix(updates), op.rank(flat))
    chosen = reshape(op, rows.chosen, [rows.count, *[1] * (op.rank(flat) - 1)])
    return reshape(op, op.Where(chosen, new, flat), op.dims(data))


@rewrite("ReduceSum", "ReduceMean", kind=Kind.ALWAYS, accuracy="rounding")
def replace_masked_sum(node: Node, op: Emitter) -> Replacement:
    """Turn a sum or mean over the rows that NonZero picks into a sum over all rows, with zeros for the others.

    ReduceSum(f(GatherND(x, Transpose(NonZero(mask)))))  ->  ReduceSum(Where(mask, f(x), 0))

    The mean of no rows is 0, as in ONNX Runtime. A model from PyTorch tests for that case itself, and gives NaN.
    """
    picked = node.inputs[0]
    if (mask := _mask_behind(picked)) is None:
        return None
    rank, axes = op.rank(picked), [] if node.input(1) is None else op.known(node.inputs[1], "axes").tolist()
    if not ({0, -rank}.intersection(axes) if axes else not node.attrs.get("noop_with_empty_axes")):
        return None
    rows = _Rows(op, mask)
    kept = op.Where(place(op, rows.chosen, 0, rank), rows.spread(picked, rank), 0)
    if node.op == "ReduceSum":
        return op.ReduceSum(kept, node.input(1), **node.attrs)
    if (dtype := op.dtype(picked)) not in (np.float16, np.float32):
        raise Decline(f"float32 cannot hold a mean in {dtype}")
    others = sorted({axis % rank for axis in axes or range(rank)} - {0})
    count = op.scalar(op.size("Mul", rows.picked(), *(op.dim(kept, axis) for axis in others)))
    total = op.ReduceSum(op.cast(kept, np.float32), node.input(1), **node.attrs)
    return op.cast(op.Div(total, op.Max(op.cast(count, np.float32), 1)), dtype)


@rewrite("Size", kind=Kind.ALWAYS)
def count_masked_elements(node: Node, op: Emitter) -> Replacement:
    """Count the elements in the rows that NonZero picks from the mask itself, as a mean over them needs.

    Size(f(GatherND(x, Transpose(NonZero(mask)))))  ->  ReduceSum(mask) * the size of a row
    """
    picked = node.inputs[0]
    if (mask := _mask_behind(picked)) is None:
        return None
    rows = _Rows(op, mask)
    return op.scalar(op.size("Mul", rows.picked(), *op.dims(rows.spread(picked, op.rank(picked)))[1:]))


def _mask_behind(tensor: Tensor) -> Tensor | None:
    """The one mask that picked a tensor's rows, if only elementwise operators on them and constants came after."""
    masks: dict[str, Tensor] = {}
    waiting, seen = [tensor], {tensor.name}
    while waiting:
        node = producer(waiting.pop())
        if node is not None and treats_elements_alone(node):
            given = {operand.name: operand for operand in node.inputs if operand.name and operand.name not in seen}
            waiting += [
                t for t in given.values() if (values := constant(t)) is None or values.size > 1 or values.ndim > 1
            ]
            seen.update(given)
            continue
        if node is None or node.operator != "GatherND" or node.attrs.get("batch_dims"):
            return None
        same_rank = len(node.outputs[0].shape or ()) == len(tensor.shape or ())
        if not same_rank or (mask := _mask_of(node.inputs[1])) is None:
            return None
        masks[mask.name] = mask
    return masks.popitem()[1] if len(masks) == 1 else None


class _Rows:
    """Takes tensors that have a row for each true element of `mask` to ones that have a row for every element."""

    def __init__(self, op: Emitter, mask: Tensor) -> None:
        self.op, self.mask = op, mask
        self.count = op.size("Mul", *op.dims(mask))
        self.chosen = reshape(op, op.cast(mask, bool), [self.count])
        self._done: dict[str, Tensor] = {}

    def picked(self) -> Tensor:
        """How many rows the mask picks, as a size."""
        return self.op.ReduceSum(self.op.cast(self.chosen, np.int64), [0])

    def flatten(self, tensor: Tensor) -> Tensor:
        return reshape(self.op, tensor, [self.count, *self.op.dims(tensor)[self.op.rank(self.mask) :]])

    def spread(self, tensor: Tensor, rank: int, depth: int = 0) -> Tensor:
        """A tensor of a lower rank, or of one row, is broadcast over the rows and stays as it is."""
        if not tensor.name or self.op.rank(tensor) < rank or (tensor.shape[0] == 1 and depth):
            return tensor
        if tensor.name not in self._done:
            node = producer(tensor)
            result = self._repeat(node, rank, depth + 1) if node is not None and depth < _DEEPEST else None
            self._done[tensor.name] = self._distribute(tensor) if result is None else result
        return self._done[tensor.name]

    def _repeat(self, node: Node, rank: int, depth: int) -> Tensor | None:
        """The same node on all rows, if it treats each by itself."""
        op, (first, *others) = self.op, node.inputs or [None]
        if node.operator == "GatherND" and not node.attrs.get("batch_dims") and _mask_of(others[0]) is self.mask:
            return self.flatten(first) if _covers(op, self.mask, first) else None
        if node.operator == "Expand":  # what the rows are used with broadcasts them again
            return self.spread(first, rank, depth) if depth == 1 else None
        if treats_elements_alone(node):
            return op.node(node.op, *(self.spread(tensor, rank, depth) for tensor in node.inputs), **node.attrs)
        is_layer = node.operator in ("MatMul", "Gemm") and not node.attrs.get("transA") and op.rank(others[0]) == 2
        if is_layer and rank > 1 and all(op.rank(bias) < 2 for bias in others[1:] if bias.name):
            return op.node(node.op, self.spread(first, rank, depth), *others, **node.attrs)
        return None

    def _distribute(self, tensor: Tensor) -> Tensor:
        """Give the n-th true element of the mask the n-th row. The row of padding is for a tensor with no rows."""
        op, rank = self.op, self.op.rank(tensor)
        turn = op.CumSum(op.cast(self.chosen, np.int64), 0, exclusive=1)
        one_row = [int(index == rank) for index in range(2 * rank)]
        padded = tensor if isinstance(tensor.shape[0], int) and tensor.shape[0] else op.Pad(tensor, one_row)
        return op.Gather(padded, clamp(op, turn, op.dim(tensor, 0)), axis=0)


def _covers(op: Emitter, mask: Tensor, tensor: Tensor) -> bool:
    """Whether the mask has the tensor's first dimensions. Different symbols must have the same largest size."""
    return op.rank(mask) <= op.rank(tensor) and all(
        same_size(mask, tensor, axis) or op.largest(mask)[axis] == op.largest(tensor)[axis]
        for axis in range(op.rank(mask))
    )


def _mask_of(indices: Tensor) -> Tensor | None:
    """The mask whose true elements these index tuples list."""
    if (unsqueeze := producer(indices, "Unsqueeze")) and _is(unsqueeze.input(1), [-1], [1]):
        column = unsqueeze.inputs[0]  # the exporter takes the one column of a 1-D mask out and puts it back
        while (step := producer(column, "Expand", "Max", "Identity")) and _changes_nothing(step):
            column = step.inputs[0]
        squeeze = producer(column, "Squeeze")
        return _mask_of(squeeze.inputs[0]) if squeeze and _is(squeeze.input(1), [-1], [1]) else None
    transpose = producer(indices, "Transpose")
    found = transpose and transpose.attrs.get("perm", [1, 0]) == [1, 0] and producer(transpose.inputs[0], "NonZero")
    return found.inputs[0] if isinstance(found, Node) else None


def _changes_nothing(node: Node) -> bool:
    if node.op != "Expand":
        return len(node.inputs) == 1
    if (shape := producer(node.inputs[1], "Shape")) is None or shape.attrs.get("start", 0) or "end" in shape.attrs:
        return False
    source = producer(shape.inputs[0], "Max", "Identity")
    return shape.inputs[0] is node.inputs[0] or (
        source is not None and [t.name for t in source.inputs] == [node.inputs[0].name]
    )


def _unflatten(op: Emitter, data: Tensor, mask: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    """Undo PyTorch's exporter, which expands a mask of rows over their elements and flattens the new rows to match."""
    flattening = producer(updates, "Reshape")
    if flattening is None or not _is(flattening.inputs[1], [-1]) or op.rank(mask) != op.rank(data):
        return mask, updates
    rows, short = flattening.inputs[0], mask
    if op.rank(rows) > 1 and (expand := producer(mask, "Expand")):
        short = expand.inputs[0]
        while (step := producer(short, "Unsqueeze")) and _appends(op, step):
            short = step.inputs[0]
        if op.rank(expand.inputs[0]) != op.rank(data) or not producer(rows, "Expand") or not _covers(op, short, data):
            return mask, updates
    return (short, rows) if op.rank(rows) == op.rank(data) - op.rank(short) + 1 else (mask, updates)


def _appends(op: Emitter, unsqueeze: Node) -> bool:
    axes, rank = constant(unsqueeze.inputs[1]), op.rank(unsqueeze.outputs[0])
    return axes is not None and bool((axes % rank >= rank - axes.size).all())


def _without_prefix(updates: Tensor) -> Tensor:
    """The updates before a Slice that keeps their first rows. It is needless, as rows are used from the front."""
    cut = producer(updates, "Slice")
    plain = cut and _is(cut.input(1), [0]) and (cut.input(3) is None or _is(cut.input(3), [0]))
    return cut.inputs[0] if cut and plain and (cut.input(4) is None or _is(cut.input(4), [1])) else updates


def _is(tensor: Tensor | None, *choices: list[int]) -> bool:
    values = constant(tensor)
    return values is not None and values.reshape(-1).tolist() in choices
