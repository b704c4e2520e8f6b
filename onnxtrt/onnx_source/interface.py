"""What an ONNX file accepts: from its declared inputs, the user's ranges and the user's data, a Signature."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxtrt.core.network import Feed, Network, all_graphs
from onnxtrt.core.signature import ShapeRange, Signature, TensorSpec
from onnxtrt.errors import InputError
from onnxtrt.onnx_source.structure import unused

Shapes = Mapping[str, Sequence[Sequence[int]]]
Declared = Sequence[int | str | None] | None  # a size, a symbol or neither for each dimension, if the rank is known
Span = tuple[int, ...]  # the least, the usual and the greatest size of one dimension

_ANONYMOUS = {"", "?", "*", "-1", "none", "null", "unk", "unknown", "dynamic"}  # these say nothing about equality
_EXTRA_TYPES = {"bfloat16", "float8_e4m3fn", "float8_e5m2"}
_MAX_ELEMENTS = 2**33
_INPUTS_LISTED = 4


class MissingRanges(InputError):
    """`names` are the inputs that lack a range. `spans` has the sizes that are known, by input and axis."""

    def __init__(self, names: Sequence[str], declared: Mapping[str, Declared], spans: Mapping[tuple[str, int], Span]):
        listed = ", ".join(f"'{name}' {_spell(declared[name])}" for name in names[:_INPUTS_LISTED])
        more = f" and {len(names) - _INPUTS_LISTED} more" if names[_INPUTS_LISTED:] else ""
        super().__init__(f"dynamic dimensions have no range: {listed}{more}.")
        self.names, self.declared, self.spans = names, declared, spans


def input_types(network: Network) -> dict[str, np.dtype]:
    """Raises InputError unless every input and output is a tensor of numbers."""
    for value in network.model.graph.output:
        if value.type.WhichOneof("value") not in (None, "tensor_type") or value.type.tensor_type.elem_type:
            _element_type("output", value)
    return {value.name: _element_type("input", value) for value in network.inputs}


def signature_of(network: Network, shapes: Shapes | None, feeds: Sequence[Feed]) -> Signature:
    """`feeds` is the user's data. A dimension without a range of its own takes that of its symbol in another input,
    or else is fixed at the size in the first feed."""
    dtypes = input_types(network)
    declared: dict[str, Declared] = {value.name: _declared(value) for value in network.inputs}
    ranges = {name: _checked_range(name, given, declared) for name, given in (shapes or {}).items()}
    for feed in feeds:
        for name, array in feed.items():
            _check_shape(f"the data for '{name}' has shape", array.shape, declared[name], "Give data of that shape.")
    sizes = _Sizes(declared, ranges, feeds)
    if unknown := [name for name in declared if sizes.spans(name) is None]:
        known = {(name, axis): span for name in declared for axis, span in enumerate(sizes.spans(name) or ())}
        ranks = {name: [None] * len(shape[0]) for name, shape in ranges.items() if declared[name] is None}
        raise MissingRanges(unknown, declared | ranks, known)
    signature = Signature(tuple(sizes.spec(name, dtype.name) for name, dtype in dtypes.items()))
    for spec in signature.inputs:
        if np.prod(spec.high, dtype=object) > _MAX_ELEMENTS or max(spec.high, default=0) > _MAX_ELEMENTS:
            raise InputError(f"'{spec.name}' may have shape {list(spec.high)}, which is too large. Narrow its range.")
    for feed in feeds:
        for spec in signature.inputs:
            if not spec.admits(feed[spec.name].shape):
                raise InputError(
                    f"the data for '{spec.name}' has shape {list(feed[spec.name].shape)}, outside {spec.allowed()}. "
                    "Give `shapes` (or --min-shapes and --max-shapes) that cover all of the data."
                )
    return signature


def with_signature(network: Network, signature: Signature) -> Network:
    """A copy whose inputs declare the signature's sizes and symbols."""
    result, meanings = network.copy(), defaultdict(set)
    for value, spec in zip(result.inputs, signature.inputs, strict=True):
        dims = [symbol or size for symbol, size in zip(spec.symbols, spec.low, strict=True)]
        for old, new in zip(_declared(value) or (), dims, strict=False):
            meanings[old].add(new)
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, dims))
    for dim in _inner_dims(result):
        if dim.HasField("dim_param") and (_size(dim) is None or len(meanings[dim.dim_param]) > 1):
            dim.Clear()  # the symbol stood for sizes that need not be equal
    return result


class _Sizes:
    def __init__(self, declared: Mapping[str, Declared], ranges: Mapping[str, ShapeRange], feeds: Sequence[Feed]):
        self._declared, self._ranges, self._feeds = declared, ranges, feeds
        self._symbols: dict[tuple[Any, ...], str] = {}
        self._written = {size for dims in declared.values() for size in dims or () if isinstance(size, str)}
        self._shared: defaultdict[tuple[Any, ...], set[Span]] = defaultdict(set)
        for name, shapes in ranges.items():
            for axis, span in enumerate(zip(*shapes, strict=True)):
                self._shared[self._identity(name, axis)].add(span)

    def spans(self, name: str) -> list[Span] | None:
        """None if some size is not known."""
        if name in self._ranges:
            return list(zip(*self._ranges[name], strict=True))
        dims = self._feeds[0][name].shape if self._feeds else self._declared[name]
        spans: list[Span] = []
        for axis, size in enumerate(dims or ()):
            if len(shared := self._shared[self._identity(name, axis)]) == 1:
                spans += shared
            elif isinstance(size, int):
                spans.append((size,) * 3)
        return spans if dims is not None and len(spans) == len(dims) else None

    def spec(self, name: str, dtype: str) -> TensorSpec:
        spans = self.spans(name) or []
        low, opt, high = (tuple(span[index] for span in spans) for index in range(3))
        symbols = (self._symbol(name, axis, span) if span[0] != span[2] else None for axis, span in enumerate(spans))
        return TensorSpec(name, dtype, low, opt, high, tuple(symbols))

    def _identity(self, name: str, axis: int) -> tuple[Any, ...]:
        """The same for dimensions that the file calls equal and the data does not show to differ."""
        dims = self._declared[name]
        if dims is None or not isinstance(dims[axis], str):
            return None, name, axis
        return dims[axis], *(feed[name].shape[axis] for feed in self._feeds)

    def _symbol(self, name: str, axis: int, span: Span) -> str:
        key: tuple[Any, ...] = (*self._identity(name, axis), span)
        if key not in self._symbols:
            free = key[0] is not None and key[0] not in self._symbols.values()
            self._symbols[key] = key[0] if free else unused(f"{name}_dim{axis}", self._written)
        return self._symbols[key]


def _element_type(side: str, value: onnx.ValueInfoProto) -> np.dtype:
    kind, number = value.type.WhichOneof("value"), value.type.tensor_type.elem_type
    if kind not in (None, "tensor_type"):
        what = f"an ONNX {kind.removesuffix('_type').replace('_', ' ')}"
    elif number not in helper.get_all_tensor_dtypes():
        what = "of no known type"
    else:
        dtype = helper.tensor_dtype_to_np_dtype(number)
        if (dtype.isbuiltin == 1 and dtype.kind in "biufc") or dtype.name in _EXTRA_TYPES:
            return dtype
        what = f"a tensor of {onnx.TensorProto.DataType.Name(number).lower()}"
    raise InputError(
        f"the {side} '{value.name}' is {what}, which a converted model cannot take or return. "
        "Export the model so that its inputs and outputs are tensors of ordinary numbers."
    )


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param if isinstance(dim.dim_param, str) and dim.dim_param.lower() not in _ANONYMOUS else None


def _declared(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    return [_size(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None


def _inner_dims(network: Network) -> list[onnx.TensorShapeProto.Dimension]:
    main, *bodies = all_graphs(network.model.graph)
    values = [value for graph in (main, *bodies) for value in (*graph.value_info, *graph.output)]
    values += [value for body in bodies for value in body.input]
    return [dim for value in values for dim in value.type.tensor_type.shape.dim]


def _spell(dims: Declared) -> str:
    return "any shape" if dims is None else f"[{', '.join('?' if size is None else str(size) for size in dims)}]"


def _checked_range(name: str, given: Any, declared: Mapping[str, Declared]) -> ShapeRange:
    if name not in declared:
        known = ", ".join(map(repr, declared)) or "none"
        raise InputError(f"there is a range of shapes for '{name}', which is not an input. The inputs are: {known}.")
    try:
        low, opt, high = (tuple(map(operator.index, shape)) for shape in given)
    except (TypeError, ValueError):
        raise InputError(f"shapes[{name!r}] is {given!r}. Give (min_shape, opt_shape, max_shape).") from None
    advice = "Match that, or export the model with those dimensions dynamic."
    for label, shape in (("min", low), ("opt", opt), ("max", high)):
        _check_shape(f"the {label} shape of '{name}' is", shape, declared[name], advice)
    said = f"the range of '{name}' is min {list(low)}, opt {list(opt)}, max {list(high)}"
    if not len(low) == len(opt) == len(high):
        raise InputError(f"{said}. Give all three the same rank.")
    for axis, span in enumerate(zip(low, opt, high, strict=True)):
        if not 0 <= span[0] <= span[1] <= span[2]:
            raise InputError(f"{said}. Dimension {axis} must have 0 <= min <= opt <= max.")
    return low, opt, high


def _check_shape(what: str, shape: Sequence[int], dims: Declared, advice: str) -> None:
    if dims is not None and len(shape) != len(dims):
        raise InputError(
            f"{what} {list(shape)}, of rank {len(shape)}, but the model declares {_spell(dims)}. "
            f"Give {len(dims)} dimensions."
        )
    if any(isinstance(fixed, int) and fixed != size for fixed, size in zip(dims or (), shape, strict=False)):
        raise InputError(f"{what} {list(shape)}, but the model declares {_spell(dims)}. {advice}")
