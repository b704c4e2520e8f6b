"""The ranges of shapes for a module, from the calls that it was seen to get.

A dimension is dynamic if it varied, if it is the batch, or if it is the length of a matrix of whole numbers, such as
token ids. Its range runs from the least size that the module accepts to the largest that was seen, rounded up.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from onnxtrt.accelerating.recording import Form
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.trials import feeds_at
from onnxtrt.core.signature import ShapeRange
from onnxtrt.samples.ranges import FEWEST_TOKENS, rounded_up

Axis = tuple[str, int]
_VALUES_TRIED = 3


def seen_ranges(form: Form) -> dict[str, ShapeRange]:
    return _ranges(form, {axis: (min(sizes), max(sizes)) for axis, sizes in _sizes(form).items()})


def wide_ranges(form: Form, start: Sandbox) -> dict[str, ShapeRange]:
    sample, sizes, probe = form.calls[0], _sizes(form), start.fork()
    probe.use_gpu(sample.tensors)

    def runs(axes: Collection[Axis], size: int) -> bool:
        shapes = {
            name: tuple(size if (name, axis) in axes else old for axis, old in enumerate(shape))
            for name, shape in sample.shapes().items()
        }
        feeds = itertools.islice(feeds_at(sample.tensors, shapes), _VALUES_TRIED)
        return any((probe if probe.is_on_gpu else start.fork()).attempt(sample.parameters, each) for each in feeds)

    spans = {axis: (min(each), max(each)) for axis, each in sizes.items()}
    for choices, room in _dimensions(form, sizes):
        least, most = spans[choices[0][0]]
        highs = sorted({rounded_up(most), room, min(2 * rounded_up(most), room)} - set(range(most + 1)), reverse=True)
        # Channels may broadcast from a size of 1, but only a batch can grow.
        evidence = [most + 1] if least == most and not room else [max(most - 1, 2), most + 1]
        axes = next((each for each in choices if least < most or any(runs(each, size) for size in evidence)), None)
        if axes is not None:
            lows = (1 << power for power in range(max(least - 1, 0).bit_length()))
            low = next((size for size in lows if runs(axes, size)), least)
            spans |= dict.fromkeys(axes, (low, next((size for size in highs if runs(axes, size)), most)))
    return _ranges(form, spans)


def _sizes(form: Form) -> dict[Axis, tuple[int, ...]]:
    axes = [(name, axis) for name, shape in form.shapes[0].items() for axis in range(len(shape))]
    return {(name, axis): tuple(shapes[name][axis] for shapes in form.shapes) for name, axis in axes}


def _dimensions(form: Form, sizes: dict[Axis, tuple[int, ...]]) -> Iterator[tuple[list[list[Axis]], int]]:
    """For each dimension, the sets of axes that it may consist of, the likeliest first, and the least room to leave."""
    tensors, taken = form.calls[0].tensors, set[Axis]()
    texts = [(name, 1) for name, x in tensors.items() if x.dim() == 2 and not x.is_floating_point()]
    for each in dict.fromkeys(sizes.values()):
        alike = [axis for axis in sizes if sizes[axis] == each]
        lengths = [axis for axis in alike if axis in texts]
        if min(each) < max(each):
            yield [alike], FEWEST_TOKENS if lengths else 0
            continue
        if each == next(iter(sizes.values())) and each[0] > 1:
            taken.update(batch := [axis for axis in alike if axis[1] == 0])
            yield [batch, *([batch[:1]] if len(batch) > 1 else [])], 0
        if lengths and each[0]:
            others = [axis for axis in alike if axis not in taken]
            yield [lengths, *([others] if others != lengths else [])], FEWEST_TOKENS


def _ranges(form: Form, spans: dict[Axis, tuple[int, int]]) -> dict[str, ShapeRange]:
    def end(name: str, which: int) -> tuple[int, ...]:
        return tuple(spans[name, axis][which] for axis in range(len(form.shapes[0][name])))

    return {name: (end(name, 0), shape, end(name, 1)) for name, shape in form.shapes[0].items()}
