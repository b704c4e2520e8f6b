"""Fourier transforms, as DFT nodes along one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxtrt.symbolic.complex_numbers import conjugate
from onnxtrt.symbolic.layout import windows
from onnxtrt.symbolic.pad import padded
from onnxtrt.symbolic.registry import Site, complex_symbolic, symbolic
from onnxtrt.symbolic.toolkit import (
    Size,
    Value,
    along,
    cast,
    count_to,
    filled,
    is_value,
    op,
    rank,
    size,
    transposed,
    with_rank,
)


def _transform(x: Value, axis: int, norm: int, forward: bool, onesided: bool = False) -> Value:
    """`norm` is PyTorch's code: divide by 1, by the root of the length, or by the length."""
    length, shape = size(x, axis), list(x.shape)
    batch = with_rank(x, max(rank(x), 3))  # some runtimes want a batch axis
    result = op.DFT(batch, None, axis + rank(batch) - rank(x), inverse=int(not forward), onesided=int(onesided))
    result = with_rank(result, len(shape))
    power = (not forward) - norm / 2  # ONNX's inverse divides by the length
    if not power:
        return result
    return result * (op.Pow(cast(length, x.dtype), power) if is_value(length) else length**power)


@complex_symbolic("_fft_c2c")
def complex_to_complex(x: Value, axes: Sequence[int], norm: int, forward: bool) -> Value:
    for axis in axes:
        x = _transform(x, axis % (rank(x) - 1), norm, forward)
    return x


@complex_symbolic("_fft_r2c")
def real_to_complex(x: Value, axes: Sequence[int], norm: int, onesided: bool) -> Value:
    spectrum = _transform(op.Unsqueeze(x, [rank(x)]), axes[-1] % rank(x), norm, True, onesided)
    return complex_to_complex(spectrum, axes[:-1], norm, True)


@complex_symbolic("_fft_c2r")
def complex_to_real(x: Value, axes: Sequence[int], norm: int, length: Size) -> Value:
    """The missing half of the spectrum is the conjugate of the given one, mirrored."""
    x, axis = complex_to_complex(x, axes[:-1], norm, False), axes[-1] % (rank(x) - 1)
    places = count_to(length)
    mirrored = length - places
    spectrum = op.Gather(x, op.Min(places, mirrored), axis=axis)
    spectrum = op.Where(along(op.Less(mirrored, places), axis, rank(x)), conjugate(spectrum), spectrum)
    return op.Gather(_transform(spectrum, axis, norm, False), 0, axis=rank(x) - 1)


@symbolic("stft.default")
@complex_symbolic("stft.default")
def short_time(
    x: Value, length: int, hop: Any, span: Any, window: Any, normalized: bool, *options: Any, site: Site
) -> Any:
    onesided, _, aligned = options
    if aligned or any(fake.is_complex() for fake in site.args if hasattr(fake, "is_complex")):
        return NotImplemented
    span = span or length
    window = filled([span], 1, x.dtype) if window is None else cast(window, x.dtype)
    left = (length - span) // 2
    frames = windows(x, -1, length, hop or length // 4) * padded(window, [0], [left, length - span - left])
    spectrum = real_to_complex(frames, [-1], int(normalized), onesided is not False)
    return transposed(spectrum, [0, 2, 1, 3] if rank(x) == 2 else [1, 0, 2])
