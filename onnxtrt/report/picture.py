"""The picture of a model: its segments side by side, and under each its modules, as wide as their arithmetic."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from onnxtrt.report import wording

if TYPE_CHECKING:
    from onnxtrt.report.data import Binding, Report, SegmentInfo

_LEVELS = 3
_NARROWEST, _NARROWEST_PARENT = 0.012, 0.04  # fractions of the whole width
_COLOURED = ("fp32", "fp16", "bf16", "int8", "fp8")


class _Leaf(NamedTuple):
    path: tuple[str, ...]
    precision: str
    share: float


@dataclasses.dataclass(frozen=True)
class Block:
    """`share` is of the whole model's arithmetic. `mix` has this block's fraction in each colour, largest first."""

    label: str
    title: str
    share: float
    mix: Sequence[tuple[str, float]]
    children: Sequence[Block] = ()


@dataclasses.dataclass(frozen=True)
class Column:
    """A segment, and the tensors that it takes from earlier ones."""

    name: str
    block: Block
    cut: Sequence[Binding]


def columns(report: Report) -> list[Column]:
    total, found, made = sum(segment.flops for segment in report.segments), [], set[tuple[str, str]]()
    for segment in report.segments:
        share = segment.flops / total if 0 < total < math.inf else 1 / len(report.segments)
        cut = [tensor for tensor in segment.inputs if segment.part or ("", tensor.name) in made]
        made.update((segment.part, tensor.name) for tensor in segment.outputs)
        leaves = list(_leaves(segment, share))
        name = wording.backend(segment.backend) + (f" for {segment.part}" if segment.part else "")
        label, children = segment.part or name, _children(segment, leaves, 0, _LEVELS)
        found.append(Column(name, _block(segment, label, name, leaves or [_Leaf((), "", share)], children), cut))
    return found


def legend(found: Sequence[Column]) -> dict[str, str]:
    """The colours in use, and what they mean."""
    names = {colour: f"TensorRT in {colour}" for colour in _COLOURED}
    names |= {"tensorrt": "TensorRT, no floats", "torch": "PyTorch", "onnxruntime": "ONNX Runtime"}
    used = {colour for column in found for colour, _ in column.block.mix}
    return {colour: name for colour, name in names.items() if colour in used}


def _leaves(segment: SegmentInfo, share: float) -> Iterator[_Leaf]:
    total = sum(module.flops for module in segment.modules)
    for module in segment.modules:
        fraction = module.flops / total if 0 < total < math.inf else 1 / len(segment.modules)
        name = module.module.removeprefix(f"{segment.part}.")
        yield _Leaf(tuple(name.split(".")) if name else (module.op,), module.precision, share * fraction)


def _children(segment: SegmentInfo, leaves: Sequence[_Leaf], depth: int, levels: int) -> list[Block]:
    """The leaves have their first `depth` names in common. Neighbours that are too narrow to see become one block."""
    groups = collections.defaultdict[tuple[str, ...], list[_Leaf]](list)
    for leaf in leaves:
        groups[leaf.path[depth : depth + 1]].append(leaf)
    if not levels or not any(groups):
        return []
    blocks = []
    for is_narrow, run in itertools.groupby(groups.values(), lambda group: _share(group) < _NARROWEST):
        members = list(run)
        if is_narrow and members[1:]:
            names = [".".join(group[0].path[: depth + 1]) for group in members]
            title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
            blocks.append(_block(segment, "", title, [leaf for group in members for leaf in group]))
            continue
        for group in members:
            end = depth + 1 if len(group[0].path) > depth else depth  # the module's own nodes have no further name
            while end > depth and len({leaf.path[end : end + 1] for leaf in group}) == 1 and group[0].path[end:]:
                end += 1
            has_children = end > depth and _share(group) >= _NARROWEST_PARENT
            children = _children(segment, group, end, levels - 1) if has_children else []
            blocks.append(
                _block(segment, ".".join(group[0].path[depth:end]), ".".join(group[0].path[:end]), group, children)
            )
    return blocks


def _block(
    segment: SegmentInfo, label: str, name: str, leaves: Sequence[_Leaf], children: Sequence[Block] = ()
) -> Block:
    shares, total = collections.defaultdict[str, float](float), _share(leaves)
    for leaf in [leaf for leaf in leaves if leaf.precision] or leaves:
        shares[leaf.precision] += leaf.share / total if total else 1 / len(leaves)
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    precisions = ", ".join(f"{wording.percent(fraction)} in {kind}" for kind, fraction in ranked if kind)
    title = "; ".join(filter(None, (f"{name}: {wording.percent(total)} of the arithmetic", precisions)))
    if segment.backend in ("torch", "onnxruntime"):
        return Block(label, title, total, [(segment.backend, 1.0)], children)
    mix = [(kind if kind in _COLOURED else "tensorrt", fraction) for kind, fraction in ranked]
    return Block(label, title, total, mix or [("tensorrt", 1.0)], children)


def _share(leaves: Sequence[_Leaf]) -> float:
    return sum(leaf.share for leaf in leaves)
