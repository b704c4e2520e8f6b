"""Laying out the texts of a padded batch in as few rows as they need. `surgery.packing` describes the slots."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from onnxtrt.core.padding import Padding


class Packer:
    """Adds the slots to a call's inputs, in the shape of the cheapest fixed profile that holds the call's texts."""

    def __init__(self, padding: Padding, device: torch.device) -> None:
        assert padding.packing is not None
        self._packing, self._device = padding.packing, device
        mask, self.slots = self._packing.mask, self._packing.slots
        self._fill, self._first = padding.fill.get(mask, 0), padding.first.get(mask)
        self._sizes = [
            (*padding.resized(mask, (0, 0), sizes), *padding.resized(self.slots, (0, 0), sizes))
            for sizes in padding.sizes
        ]
        self._positions = np.arange(self._packing.stride, dtype=np.int32)

    def __call__(self, values: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], bool]:
        """The inputs with their slots, and whether they may be padded. Reading the mask waits for the GPU."""
        given = values[self._packing.mask]
        if self.slots in values:  # a call of the warm-up
            return dict(values), True
        if not given.numel() or (given.is_cuda and torch.cuda.is_current_stream_capturing()):
            return {**values, self.slots: self._in_place(*given.shape)}, self._first is None
        mask = given.cpu().numpy()
        if self._first is not None and not self._first[1] <= mask[:, 0].min() <= mask[:, 0].max() <= self._first[2]:
            return {**values, self.slots: self._in_place(*given.shape)}, False
        lengths = (mask.shape[1] - (mask[:, ::-1] != self._fill).argmax(1)).tolist()  # an empty row stays whole
        starts, rows, width = self._layout(lengths, mask.shape[1])
        slots, stride = np.full(rows * width, -1, np.int32), self._packing.stride
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            slots[start : start + length] = self._positions[:length] + row * stride
        return {**values, self.slots: torch.from_numpy(slots.reshape(rows, width)).to(self._device)}, True

    def _layout(self, lengths: Sequence[int], longest: int) -> tuple[list[int], int, int]:
        total = sum(lengths)
        for most_texts, most_tokens, rows, width in self._sizes:
            if len(lengths) <= most_texts and longest <= most_tokens and total <= rows * width:
                starts, needed = best_fit(lengths, width)
                if needed <= rows:
                    return starts, rows, width
        return *best_fit(lengths, longest), longest

    def _in_place(self, rows: int, length: int) -> torch.Tensor:
        """Every text in a row of its own, with its padding."""
        firsts, positions = (torch.arange(size, dtype=torch.int32, device=self._device) for size in (rows, length))
        return firsts[:, None] * self._packing.stride + positions


def best_fit(lengths: Sequence[int], width: int) -> tuple[list[int], int]:
    """The first slot of each text, and the number of rows. The longest goes first, to the fullest row with room."""
    starts, rows = [0] * len(lengths), 0
    spaces: list[tuple[int, int]] = []  # the free slots of each row, and the first of them
    for text in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[text]
        if (place := bisect.bisect_left(spaces, (length, 0))) < len(spaces):
            free, start = spaces.pop(place)
        else:
            free, start, rows = width, rows * width, rows + 1
        starts[text] = start
        bisect.insort(spaces, (free - length, start + length))
    return starts, rows
