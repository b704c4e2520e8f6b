"""Finding the output shapes of a call that cannot run on fake tensors, by running it on real ones."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from onnxtrt.errors import ConversionError
from onnxtrt.fx.fakes import SYMBOLIC, value_at
from onnxtrt.fx.proxy import OpaqueCall
from onnxtrt.runtime.calling.calls import Extent, measures
from onnxtrt.runtime.calling.cuda_only import has_changed

Sizes = Mapping[str, int]

_GUESS = 6  # for a size that data decides
_MOST_ELEMENTS = 2**24  # in the inputs of an experiment at another size than the sample's
_LARGEST_STRIDE = 64


def probe(call: OpaqueCall, fakes: Sequence[Any], seen: Sequence[Sequence[Any]]) -> tuple[Any, OpaqueCall]:
    """What one of the experiments returned, and the call with its writes and its outputs' shapes and types.

    `seen` has the inputs of real calls to the same target, preferred to made-up data. Call it outside modes.
    """
    real = next((inputs for inputs in seen if _resembles(inputs, fakes)), None)
    runs, errors, written = [], [], set(call.written)
    for inputs in _experiments(fakes, real):
        before = [item.clone() if torch.is_tensor(item) else item for item in inputs]
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                runs.append((inputs, call.run(inputs)[0]))
        except Exception as error:  # made-up data and sizes need not suit it
            errors.append(error)
        written.update(
            index for index, old in enumerate(before) if torch.is_tensor(old) and has_changed(old, inputs[index])
        )
    rows = [
        (measures(inputs), [*filter(torch.is_tensor, tree_leaves(result)), *(inputs[i] for i in sorted(written))])
        for inputs, result in runs
    ]
    kinds = {tuple((tensor.ndim, tensor.dtype) for tensor in outputs) for _, outputs in rows}
    plain = any(leaf is not None and not torch.is_tensor(leaf) for _, result in runs for leaf in tree_leaves(result))
    if len(kinds) != 1 or plain:
        cause = "it does not return the same number and kinds of tensor, and only tensors"
        cause = cause if kinds else " ".join(str(errors[0]).split())
        raise ConversionError(
            f"{call.name} cannot be traced, and its output shapes could not be found by running it ({cause}): "
            "make it a torch.library.custom_op with a register_fake kernel"
        )
    dynamic = [index for index, size in enumerate(measures(fakes)) if isinstance(size, torch.SymInt)]
    known = [row for row, _ in rows]
    shapes = tuple(
        tuple(
            _extent(known, [outputs[index].shape[axis] for _, outputs in rows], dynamic) for axis in range(tensor.ndim)
        )
        for index, tensor in enumerate(rows[0][1])
    )
    dtypes = tuple(tensor.dtype for tensor in rows[0][1])
    return runs[0][1], dataclasses.replace(call, written=tuple(sorted(written)), shapes=shapes, dtypes=dtypes)


def _resembles(inputs: Sequence[Any], fakes: Sequence[Any]) -> bool:
    tensors = [item for item in fakes if torch.is_tensor(item)]
    return len(inputs) == len(tensors) and all(
        (real.ndim, real.dtype) == (fake.ndim, fake.dtype)
        and all(isinstance(size, torch.SymInt) or size == own for size, own in zip(fake.shape, real.shape, strict=True))
        for real, fake in zip(inputs, tensors, strict=True)
    )


def _experiments(fakes: Sequence[Any], real: Sequence[Any] | None) -> Iterator[list[Any]]:
    generator = torch.Generator().manual_seed(0)
    numbers = [size for size in measures(fakes) if isinstance(size, SYMBOLIC)]
    sample, *others = _sizes(numbers)
    for sizes, style in [*((sample, style) for style in range(4)), *((sizes, 0) for sizes in others)]:
        shapes = [[value_at(size, sizes) for size in measures([fake])] for fake in fakes]
        if sizes is not sample and sum(torch.Size(map(int, shape)).numel() for shape in shapes) > _MOST_ELEMENTS:
            continue
        examples = iter(real or ())
        has_rows = all(size > 1 for shape in shapes for size in shape[:1])
        yield [
            _data(shape, fake.dtype, next(examples, None), style, has_rows, generator)
            if torch.is_tensor(fake)
            else shape[0]
            for fake, shape in zip(fakes, shapes, strict=True)
        ]


def _sizes(numbers: Sequence[Any]) -> list[Sizes]:
    """The sample's sizes, then each dynamic one at other values within its range."""
    if not numbers:
        return [{}]
    environment = numbers[0].node.shape_env
    symbols = sorted({symbol for number in numbers for symbol in number.node.expr.free_symbols}, key=str)
    hints = environment.backed_var_to_val
    sample = {str(symbol): int(hints.get(symbol, _GUESS)) for symbol in symbols}
    found: list[Sizes] = [sample]
    for symbol, (name, hint) in zip(symbols, sample.items(), strict=True):
        limits = environment.var_to_range[symbol]
        ends = [int(end) for end in (limits.lower, limits.upper) if end.is_Integer and end > 1]
        wanted = {hint + 1, hint + 2, hint + 3, hint - 1, 2 * hint, 3 * hint + 1, hint // 2, *ends}
        found += [sample | {name: size} for size in sorted(wanted) if size > 0 and size in limits and size != hint]
    return [*found, {name: 2 * hint for name, hint in sample.items()}]


def _data(
    shape: list[int],
    dtype: torch.dtype,
    real: torch.Tensor | None,
    style: int,
    has_rows: bool,
    generator: torch.Generator,
) -> torch.Tensor:
    """Data of one of four styles. Integers may be indices or offsets, so they stay small and in order."""
    if real is not None and real.numel():
        shrunk = any(size < own for size, own in zip(shape, real.shape, strict=True))
        for axis, size in enumerate(shape):
            real = real.index_select(axis, torch.arange(size) % real.shape[axis])
        if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
            return torch.zeros_like(real) if shrunk else real // (1 + style)
        if style == 0:
            return real.clone()
    noise = torch.rand(shape, generator=generator)
    if dtype.is_floating_point or dtype.is_complex:
        return [noise, torch.ones(shape), (noise - 0.5) * 8, -noise][style].to(dtype)
    if dtype == torch.bool:
        return noise < (0.5, 1, 0.2, 0)[style]
    ones = noise.numel() * style // 3 if has_rows else 0
    return (torch.arange(noise.numel()) >= noise.numel() - ones).reshape(shape).to(dtype)


def _extent(known: Sequence[Sequence[int]], sizes: Sequence[int], dynamic: Sequence[int]) -> Extent | None:
    """The simplest formula that gives every size that was seen."""
    rows = list(zip(known, sizes, strict=True))
    matching = (extent for extent in _formulas(rows, dynamic) if all(extent.of(row) == size for row, size in rows))
    return next(matching, None)


def _formulas(rows: Sequence[tuple[Sequence[int], int]], dynamic: Sequence[int]) -> Iterator[Extent]:
    first, size = rows[0]
    yield from (Extent((index,)) for index in dynamic)
    yield Extent((), size)
    for factors in [*zip(dynamic), *itertools.combinations_with_replacement(dynamic, 2)]:
        product = Extent(factors).of
        other, other_size = max(rows, key=lambda row: abs(product(row[0]) - product(first)))
        if run := product(other) - product(first):
            scale = (other_size - size) // run
            yield Extent(factors, scale, size - scale * product(first))
    for index, divisor in itertools.product(dynamic, range(2, _LARGEST_STRIDE + 1)):
        yield from (Extent((index,), 1, size * divisor - first[index] + rest, divisor) for rest in range(divisor))
