"""The geometry of the page's charts, worked out here so that the page needs no script."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxtrt.report.data import TensorError

LEFT, RIGHT, TOP, BOTTOM = 52, 988, 12, 212
_COLUMNS = 240
_FLOOR, _CEILING = -8, 3  # powers of ten


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    y: float
    tensor: TensorError


class ErrorChart:
    """Error against position, on a logarithmic scale. Of the tensors that share a column, the worst is drawn."""

    def __init__(self, tensors: Sequence[TensorError], marked: Sequence[TensorError], limit: float | None) -> None:
        every = [*tensors, *marked]
        powers = [_power(error) for error in (*(tensor.error for tensor in every), *filter(None, [limit]))]
        self._low = min(math.floor(min(powers)), _CEILING - 1)
        self._high = max(math.ceil(max(powers)), self._low + 1)
        self._first = min(tensor.position for tensor in every)
        self._span = max(max(tensor.position for tensor in every) - self._first, 1)
        by_error = sorted(tensors, key=lambda tensor: _power(tensor.error))
        worst = {(tensor.position - self._first) * _COLUMNS // self._span: tensor for tensor in by_error}
        self.points = [self._point(worst[column]) for column in sorted(worst)]
        self.marks = [self._point(tensor) for tensor in marked]
        self.limit = (limit, self._y(_power(limit))) if limit else None
        self.rows = [(self._y(power), _decade(power)) for power in range(self._low, self._high + 1)]
        positions = sorted({self._first + self._span * step // 5 for step in range(6)})
        self.columns = [(self._x(position), f"{position:,}") for position in positions]

    def _x(self, position: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * ((position - self._first) / self._span), 1)

    def _y(self, power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - self._low) / (self._high - self._low), 1)

    def _point(self, tensor: TensorError) -> Point:
        return Point(self._x(tensor.position), self._y(_power(tensor.error)), tensor)


def bars(histogram: Sequence[int], tolerance: float) -> list[tuple[float, str, bool]]:
    """For each bin: its height from 0 to 1, its caption, and whether all of it lies beyond the tolerance.

    Heights are logarithmic, since the few elements that are far off matter most.
    """
    tallest = math.log1p(max([1, *histogram]))
    result = []
    for power, count in enumerate(histogram, 1 - len(histogram)):
        start = "0" if power == 1 - len(histogram) else f"1e{power}"
        span = "1 and above" if power == 0 else f"{start} to 1e{power + 1}"
        beyond = start != "0" and 10.0**power >= tolerance
        result.append((math.log1p(max(count, 0)) / tallest, f"{span}: {count:,}", beyond))
    return result


def _power(error: float) -> float:
    return math.log10(max(error, 10.0**_FLOOR)) if error < 10.0**_CEILING else _CEILING


def _decade(power: int) -> str:
    return {_FLOOR: "≤", _CEILING: "≥"}.get(power, "") + (f"1e{power}" if power else "1")
