"""The inputs that a model is validated on, made from the user's sample and ranges of shapes. All are seeded."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed
from onnxtrt.core.signature import Shape, ShapeRange, Signature, TensorSpec
from onnxtrt.errors import InputError
from onnxtrt.samples.floats import nudge, vary_floats
from onnxtrt.samples.integers import Change, into_range, resize, vary_integers, vary_mask
from onnxtrt.samples.padding import left_padded
from onnxtrt.samples.sizes import Sizes, Space

__all__ = ["Variation", "feeds_of", "invent", "is_meaningful", "paddings", "resize", "shape_ranges", "variations"]

# How far made-up values depart from the sample's, from the furthest to the least.
_LEVELS = _ALL_NEW, _NEW_FLOATS, _NUDGED, _PLAIN, _ZERO_INDICES = range(5)
_SHAPES_TRIED = 4
LARGEST = "largest shapes"


@dataclasses.dataclass(frozen=True)
class Variation:
    """One trial. Take the first of `feeds` that the original model accepts and that `is_meaningful`.

    `shapes` are those that the label promises, if it does. `fallback` is the label for any feed but the first, if
    that one alone deserves `label`. `is_any` says that no feed is better than another. `range_end` has the declared
    shapes, if this is the trial for the smallest or the largest. `sizes` are those of the first feed, if they differ
    from the sample's. `shortfall` says why the feeds are smaller than that instead.
    """

    label: str
    make: Callable[[], Iterator[Feed]]
    shapes: Mapping[str, Shape] | None = None
    fallback: str = ""
    is_any: bool = False
    range_end: dict[str, Shape] | None = None
    sizes: Sizes | None = None
    shortfall: str = ""

    @classmethod
    def of(cls, label: str, feeds: Sequence[Feed], fallback: str = "") -> Variation:
        return cls(label, feeds.__iter__, fallback=fallback)

    @property
    def feeds(self) -> Iterable[Feed]:
        return self.make()


def shape_ranges(
    shapes: Mapping[str, Sequence[Sequence[int]]] | None, sample_shapes: Mapping[str, Sequence[int]]
) -> dict[str, ShapeRange]:
    """(low, opt, high) for every input. One that `shapes` leaves out is fixed at the sample's shape."""
    for name in shapes or {}:
        if name not in sample_shapes:
            known = ", ".join(map(repr, sample_shapes)) or "none"
            raise InputError(f"shapes names {name!r}, which is not a tensor input. The inputs are: {known}.")
    return {
        name: _checked(name, shapes[name], tuple(shape)) if shapes and name in shapes else (tuple(shape),) * 3
        for name, shape in sample_shapes.items()
    }


def variations(signature: Signature, feed: Feed) -> list[Variation]:
    """A second input at the sample's shapes; and at the optimal, smallest, largest and mixed shapes that differ."""
    if not signature.inputs:
        return []
    space = Space(signature, {name: array.shape for name, array in feed.items()})
    found = [Variation("second input", functools.partial(feeds_of, space, feed, "second input", [space.sample]))]
    seen = [space.sample]
    for label, wanted, end, is_any in (
        ("optimal shapes", [space.opt], None, False),
        ("smallest shapes", space.ends(space.low), {spec.name: spec.low for spec in signature.inputs}, False),
        (LARGEST, space.ends(space.high), {spec.name: spec.high for spec in signature.inputs}, False),
        ("mixed shapes", space.mixed(), None, True),
    ):
        nearest = [space.nearest(sizes) for sizes in wanted[:_SHAPES_TRIED]]
        if nearest[0] in seen:
            continue
        fresh = [sizes for place, sizes in enumerate(nearest) if sizes and sizes not in [*seen, *nearest[:place]]]
        shapes = None if is_any else space.shapes(nearest[0] or wanted[0])
        make = functools.partial(feeds_of, space, feed, label, fresh)
        found.append(Variation(label, make, shapes, is_any=is_any, range_end=end, sizes=next(iter(fresh), None)))
        seen += fresh[:1]
    return found


def paddings(feed: Feed) -> list[Variation]:
    """If there is a mask among the inputs, the sample with left padding, and with a row that is hidden altogether."""
    empty, padded = (
        {name: mask for name, array in feed.items() if (mask := left_padded(name, array, empty_row)) is not None}
        for empty_row in (True, False)
    )
    if all(np.array_equal(mask, padded[name]) for name, mask in empty.items()):
        return [Variation.of("left padding", [feed | padded])] if padded else []
    return [Variation.of("left padding with an empty row", [feed | empty, feed | padded], "left padding")]


def is_meaningful(results: Mapping[str, Any], sample_results: Mapping[str, Any]) -> bool:
    """False if a generated input brings NaNs or infinities into an output where the sample brings none."""
    return all(_is_finite(value) or not _is_finite(sample_results.get(name)) for name, value in results.items())


def invent(spec: TensorSpec, seed: int, careful: bool = False) -> np.ndarray:
    """An input at the optimal shape for a file that comes without one. The name hints at what integers mean.

    `careful` is for a model that refuses the first attempt or makes NaNs of it: positive floats, and ids of 0 and 1.
    """
    rng, dtype, shape, name = _generator(spec.name, seed), np.dtype(spec.dtype), spec.opt, spec.name.lower()
    values: Any
    if "mask" in name:
        values = np.ones(shape)
    elif is_float(dtype):
        values = rng.uniform(0.1, 0.9, shape) if careful else rng.standard_normal(shape)
    elif dtype.kind not in "biu":
        raise InputError(f"cannot make up values of type {dtype} for '{spec.name}'. Give a sample (or --inputs).")
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif "len" in name or (not shape and dtype.kind != "b"):
        values = np.ones(shape)
    elif careful or dtype.kind == "b" or "type" in name or "segment" in name:
        values = rng.integers(0, 2, shape)
    elif dtype.itemsize < 4:
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    else:
        values = rng.integers(0, 100 if "ids" in name or "token" in name else 2, shape)
    return np.array(values, dtype, order="C")


def _checked(name: str, given: Any, sample: Shape) -> ShapeRange:
    try:
        low, opt, high = (tuple(map(operator.index, shape)) for shape in given)
    except (TypeError, ValueError):
        raise InputError(
            f"shapes[{name!r}] is {given!r}. Give three shapes of whole numbers: (min_shape, opt_shape, max_shape)."
        ) from None
    said = f"shapes[{name!r}] is {list(low)}, {list(opt)}, {list(high)}"
    if {len(low), len(opt), len(high)} != {len(sample)}:
        raise InputError(f"{said}, but the input has shape {list(sample)}. Give {len(sample)} sizes in each shape.")
    for axis, size in enumerate(sample):
        if not 0 <= low[axis] <= opt[axis] <= high[axis]:
            raise InputError(f"{said}. Dimension {axis} must have 0 <= min <= opt <= max.")
        if not low[axis] <= size <= high[axis]:
            raise InputError(
                f"{said}, but dimension {axis} of the sample is {size}. Widen the range or give a sample inside it."
            )
    return low, opt, high


def _generator(*keys: str | int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(repr(key).encode()) for key in keys])


def _is_finite(value: Any) -> bool:
    return not (isinstance(value, np.ndarray) and is_float(value.dtype)) or bool(np.isfinite(value).all())


def feeds_of(space: Space, feed: Feed, label: str, choices: Sequence[Sizes]) -> Iterator[Feed]:
    """Inputs like `feed` at each of these sizes in turn, from the most demanding values to the sample's own."""
    for sizes, level in itertools.product(choices, _LEVELS):
        changes = [(space.sample[symbol], size) for symbol, size in sizes.items() if size != space.sample[symbol]]
        if changes or level < _PLAIN:  # without new sizes or values it would be the sample again
            yield feed | {
                name: _vary(feed[name], shape, changes, level, _generator(label, name, level))
                for name, shape in space.shapes(sizes).items()
            }


def _vary(
    sample: np.ndarray, shape: Shape, changes: Sequence[Change], level: int, rng: np.random.Generator
) -> np.ndarray:
    if 0 in shape or sample.dtype.kind in "OSU":
        return resize(sample, shape)
    with np.errstate(all="ignore"):
        if sample.dtype.kind == "c":
            values = _vary(sample.real, shape, changes, level, rng) + 1j * _vary(sample.imag, shape, (), level, rng)
        elif is_float(sample.dtype):
            wide = sample if sample.itemsize >= 4 else sample.astype(np.float32)
            values = _vary_real(wide, shape, changes, level, rng)
        else:
            values = _vary_whole(sample, shape, changes, level, rng)
        return np.array(values, sample.dtype, order="C")


def _vary_real(
    sample: np.ndarray, shape: Shape, changes: Sequence[Change], level: int, rng: np.random.Generator
) -> np.ndarray:
    if level >= _PLAIN:
        values = resize(sample, shape)
        if level == _ZERO_INDICES and sample.ndim == 2 and sample.shape[1] == 5:  # regions of interest
            values[:, 0] = 0
        return values
    constant = not sample.size or bool((sample == sample.flat[0]).all())
    may_be_mask = sample.size > 1 and sample.ndim == 2 and sample.flat[0] == 1 and level == _ALL_NEW
    if constant and sample.size != 1 and not may_be_mask and level < _NUDGED:
        # A sample of zeros, or an empty cache, stands for data and would check nothing.
        size = sample.flat[0] if sample.size and sample.flat[0] else 1
        return size * rng.uniform(0.1, 1, shape)
    if (sample == np.round(sample)).all() or (sample.size > 4 and _two_values(sample) is not None):
        values = _vary_whole(sample, shape, changes, level, rng)
        unchanged = level == _ALL_NEW and _two_values(sample) is None and np.array_equal(values, sample)
        return values + unchanged
    return nudge(sample, shape, rng) if level == _NUDGED else vary_floats(sample, shape, rng)


def _vary_whole(
    sample: np.ndarray, shape: Shape, changes: Sequence[Change], level: int, rng: np.random.Generator
) -> np.ndarray:
    pair = _two_values(sample)
    is_mask = pair is not None and (set(pair) <= {0, 1} or (is_float(sample.dtype) and sample.size > 4))
    may_be_lengths = pair == (1, 1) and sample.ndim == 1 and sample.dtype != bool  # which must not become 0
    if level == _ALL_NEW and sample.size and not may_be_lengths:
        if sample.dtype == bool and sample.size == 1:
            return resize(sample if changes else ~sample, shape)
        if pair is not None and is_mask and sample.size > 1:
            first, other = pair if pair[0] != pair[1] else (pair[0], 1 - pair[0])
            return np.where(vary_mask(sample == first, shape, rng), first, other)
        if sample.dtype != bool and not is_mask:
            return vary_integers(sample, shape, changes, rng)
    values = resize(sample, shape)
    if is_mask and level < _PLAIN:
        return values
    if level == _ZERO_INDICES and sample.dtype.kind == "i":  # for indices into something that no input shows
        return np.zeros_like(values)
    return into_range(values, sample, changes, as_indices=level >= _NUDGED)


def _two_values(sample: np.ndarray) -> tuple[Any, Any] | None:
    """The greatest value and the least, if there are no others."""
    if not sample.size:
        return None
    least, most = sample.min(), sample.max()
    return (most.item(), least.item()) if ((sample == least) | (sample == most)).all() else None
