"""The sizes that a decoder is built for, and where each layer's keys and values are kept."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxtrt.core.tensors import torch_dtype

_MOST_ELEMENTS = 1 << 30  # of one tensor; TensorRT counts some in 32 bits


@dataclasses.dataclass(frozen=True)
class Stacks:
    """Keys and values of one shape are the rows of a stack, so that one kernel appends to all of them.

    `shapes` has the rows, heads and head size of each stack. `places` has the stack and row of each layer's keys, and
    then of its values.
    """

    shapes: Sequence[tuple[int, int, int]] = ()
    places: Sequence[tuple[int, int]] = ()

    @classmethod
    def of(cls, heads: Sequence[tuple[int, int]], tokens: int) -> Stacks:
        """For tensors with these (heads, head size), and at most this many tokens in a batch."""
        shapes: list[tuple[int, int, int]] = []
        places, latest = [], dict[tuple[int, int], int]()
        for count, size in heads:
            if (count, size) not in latest or (
                shapes[latest[count, size]][0] + 1
            ) * count * size * tokens > _MOST_ELEMENTS:
                latest[count, size] = len(shapes)
                shapes.append((0, count, size))
            rows = shapes[stack := latest[count, size]][0]
            shapes[stack] = rows + 1, count, size
            places.append((stack, rows))
        return cls(shapes, places)

    def sized(self, batch: int, length: int) -> list[tuple[int, ...]]:
        return [(rows, batch, heads, length, size) for rows, heads, size in self.shapes]

    def split(self, stacks: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's keys and values, as views."""
        rows = [stacks[stack][row] for stack, row in self.places]
        return list(zip(rows[::2], rows[1::2], strict=True))

    def join(self, layers: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
        placed = list(zip(self.places, (tensor for pair in layers for tensor in pair), strict=True))
        return [torch.stack([x for (stack, _), x in placed if stack == index]) for index in range(len(self.shapes))]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A call is padded to one of the `batches`, and its cache to one of the `capacities`, both in rising order.

    A prompt is read in pieces of `chunk` tokens. `source` and `width` are the most tokens of an encoder's result and
    their size, or 0. Without `takes_source_mask`, no other number of them will do. `counts_positions` says that a
    token which is given no position has its place in the cache for one.
    """

    batches: Sequence[int]
    capacities: Sequence[int]
    chunk: int
    vocabulary: int
    logits: int
    logits_type: str
    cache_type: str
    takes_positions: bool
    counts_positions: bool
    past: Stacks
    cross: Stacks = Stacks()
    source: int = 0
    width: int = 0
    takes_source_mask: bool = False

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch_dtype(self.cache_type)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Sizes:
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**data, **{name: Stacks(**data[name]) for name in ("past", "cross")}})


def part_names(name: str, sizes: Sizes) -> list[str]:
    """Of a model's step, and if it has an encoder, of the projection of that one's result."""
    return [f"{name} (step)", *([f"{name} (cross-attention)"] if sizes.source else [])]
