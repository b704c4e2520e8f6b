"""Tensors of one value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import Size, Value, all_fixed, cast, constant, filled, is_value, onnx_type, sizes

FILL = "fill"  # in a value's metadata: the number that all of its elements equal


def _full(shape: Sequence[Size], item: Any, site: Site) -> Value:
    result = filled(shape, item, site.result.dtype)
    if not is_value(item):
        result.meta[FILL] = item
    return result


def _fill(site: Site) -> int:
    return int("ones" in site.name)


@symbolic("zeros.default", "ones.default", "empty.memory_format", "empty_strided", "empty_permuted")
def of_shape(shape: Sequence[Size], *_: Any, site: Site) -> Value:
    return _full(shape, _fill(site), site)


@symbolic("new_zeros", "new_ones", "new_empty", "new_empty_strided")
def new_of_shape(x: Value, shape: Sequence[Size], *_: Any, site: Site) -> Value:
    return _full(shape, _fill(site), site)


@symbolic("zeros_like", "ones_like", "empty_like", "zero")
def like(x: Value, *, site: Site) -> Value:
    return _full(sizes(x), _fill(site), site)


@symbolic("full.default")
def full(shape: Sequence[Size], item: Any, *, site: Site) -> Value:
    return _full(shape, item, site)


@symbolic("new_full")
def new_full(x: Value, shape: Sequence[Size], item: Any, *, site: Site) -> Value:
    return _full(shape, item, site)


@symbolic("full_like", "fill")
def full_like(x: Value, item: Any, *, site: Site) -> Value:
    return _full(sizes(x), item, site)


@symbolic("scalar_tensor")
def scalar(item: Any, *, site: Site) -> Value:
    return cast(item, site.result.dtype)


@symbolic("linspace.default", "logspace.default", "eye", "tril_indices", "triu_indices")
@symbolic("hann_window", "hamming_window", "blackman_window", "bartlett_window", "kaiser_window")
@symbolic("fft_fftfreq", "fft_rfftfreq")
def tabulated(*args: Any, site: Site) -> Any:
    """With fixed arguments, PyTorch itself computes the constant."""
    if not all_fixed(*args):
        return NotImplemented
    return constant(site.target(*site.args, **site.kwargs).double().numpy(), onnx_type(site.result.dtype))
