"""Tracing PyTorch's quantised modules, whose tensors and packed weights the tracer cannot hold.

In the trace a quantised tensor is a float one with the values that it stands for, and each operator is the float one
followed by fake quantisation. PyTorch's own kernels still give the results that the graph is checked against.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from onnxtrt.capture.eager import slots
from onnxtrt.capture.formats import observers
from onnxtrt.fx.dispatch import without_modes
from onnxtrt.fx.modules import use_plain_state_dict
from onnxtrt.fx.tracer import current_tracer, node_of
from onnxtrt.symbolic.quantised import fake_quantise

Packed = Callable[[], Any]  # gives the script object that holds a layer's weights

_RANGES = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(2**31), 2**31 - 1)}
# These only move or pick values, so their results need no rounding.
_MOVING = frozenset(
    """__getitem__ adaptive_max_pool2d channel_shuffle chunk clone contiguous detach dropout expand flatten max_pool1d
    max_pool2d permute pixel_shuffle relu relu_ reshape select slice split squeeze transpose unflatten unsqueeze
    view""".split()  # noqa: SIM905
)
_WEIGHT_NODES = 32  # more than it takes to fold a batch norm into a weight
_FIXED_SCALES = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}  # for quint8


def has_packed_weights(model: torch.nn.Module) -> bool:
    """Such a model runs only on the CPU. Moving it to a GPU can end the process."""
    return any(map(_is_packed, slots.walk(model).values()))


def _is_packed(value: Any) -> bool:
    return isinstance(value, torch.ScriptObject) and ".quantized." in value._type().qualified_name()


def hide_packed_weights(model: torch.nn.Module) -> None:
    """From the tracer, in a copy that is made for one trace."""
    hidden = {path: value for path, value in slots.walk(model).items() if _is_packed(value)}
    for path, value in hidden.items():
        slots.write(model, path, lambda value=value: value)
    for module in model.modules() if hidden else ():
        use_plain_state_dict(module)


@dataclasses.dataclass(frozen=True)
class _Levels:
    scale: float
    zero: int
    dtype: torch.dtype


class QuantisedAsFloats(TorchFunctionMode):
    """To be entered last, so that what it calls passes through the other modes. `inputs` are the trace's."""

    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._inputs = list(inputs)
        self._known: dict[int, tuple[torch.Tensor, _Levels]] = {}  # the tensor is held, so that its id is not reused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == observers.FUSED:
            found = observers.parameters(func, args, kwargs)
            return args[0].clone() if found is None else self._fake_quantised(args[0], *found)
        if name in ("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"):
            x, scale, zero, *axis, low, high = _in_order(getattr(torch.ops.aten, name), args, kwargs)
            return self._fake_quantised(
                x, torch.as_tensor(scale), torch.as_tensor(zero), next(iter(axis), None), low, high
            )
        if getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", "").startswith("quantized::"):
            return self._operator(name, _in_order(func, args, kwargs))
        if name == "quantize_per_tensor" and "decomposed" not in str(func):
            x, scale, zero, dtype = _in_order(torch.ops.aten.quantize_per_tensor, args, kwargs)
            return self._rounded(x, _Levels(float(scale), int(zero), dtype))
        if not self._known or (levels := self._levels(args)) is None:
            return func(*args, **kwargs)
        return self._on_quantised(name, func, args, kwargs, levels)

    def _fake_quantised(self, x: torch.Tensor, scale: torch.Tensor, *others: Any) -> torch.Tensor:
        """A symmetric observer puts the largest weight halfway between two levels. PyTorch multiplies by the scale's
        reciprocal where ONNX divides, which can choose the other level, so weights are rounded PyTorch's way first."""
        if self._is_weight(x):
            axis = others[1]
            step = scale.reshape([] if axis is None else [-1, *[1] * (x.dim() - 1 - axis)])
            x = (x * step.reciprocal()).round() * step
        return fake_quantise(x, scale, *others)

    def _is_weight(self, x: torch.Tensor) -> bool:
        tracer = current_tracer()
        inputs, found = {node_of(each, tracer) for each in self._inputs}, [node_of(x, tracer)]
        for node in found:
            if node in inputs or len(found) > _WEIGHT_NODES:
                return False
            found += node.all_input_nodes if node else []
        return True

    def _levels(self, args: Any) -> _Levels | None:
        return next((self._known[id(leaf)][1] for leaf in tree_leaves(args) if id(leaf) in self._known), None)

    def _rounded(self, x: torch.Tensor, levels: _Levels) -> torch.Tensor:
        scale, zero = torch.tensor(levels.scale), torch.tensor(levels.zero)
        return self._marked(fake_quantise(x, scale, zero, None, *_RANGES[levels.dtype]), levels)

    def _marked(self, x: torch.Tensor, levels: _Levels) -> torch.Tensor:
        self._known[id(x)] = x, levels
        return x

    def _on_quantised(self, name: str, func: Any, args: Any, kwargs: Any, levels: _Levels) -> Any:
        """An ordinary operator keeps its input's scale and zero point."""
        facts = {"is_quantized": True, "q_scale": levels.scale, "q_zero_point": levels.zero, "dtype": levels.dtype}
        if (asked := getattr(func.__self__, "__name__", "") if name == "__get__" else name) in facts:
            return facts[asked]
        if name == "dequantize":
            return args[0].clone()
        if name == "int_repr":
            dtype = {torch.quint8: torch.uint8, torch.qint8: torch.int8}.get(levels.dtype, torch.int32)
            return ((args[0] / levels.scale).round() + levels.zero).to(dtype)
        if name in _FIXED_SCALES:
            scale, zero = _FIXED_SCALES[name]
            levels = _Levels(scale, zero + _RANGES[levels.dtype][0], levels.dtype)
        finish = self._marked if name in _MOVING else self._rounded
        result = func(*args, **kwargs)
        if not any(map(torch.is_tensor, tree_leaves(result))):
            return result
        return tree_map_only(torch.Tensor, lambda x: finish(x, levels) if x.is_floating_point() else x, result)

    def _operator(self, name: str, args: list[Any]) -> torch.Tensor:
        """One of `torch.ops.quantized`. Most take the scale and the zero point of their result last."""
        plain, has_relu = name.replace("_relu", ""), "_relu" in name and name != "leaky_relu"
        activate = torch.relu if has_relu else lambda x: x
        if plain in ("linear_dynamic", "linear_dynamic_fp16"):
            return activate(_dynamic_linear(*args) if plain == "linear_dynamic" else _linear(*args[:2]))
        if (levels := self._levels(args)) is None:
            raise NotImplementedError(f"quantized::{name} is not supported")
        if name in ("relu6", "dropout"):
            return self._rounded(F.relu6(args[0]) if name == "relu6" else args[0], levels)
        if plain == "mul_scalar" and args[1] > 0:
            return self._marked(activate(args[0] * args[1]), dataclasses.replace(levels, scale=levels.scale * args[1]))
        if name in ("elu", "celu"):
            args = [args[0], *args[3:], *args[1:3]]
        function = _convolution if plain.startswith("conv") else _FUNCTIONS.get(plain if has_relu else name)
        if function is None or len(args) < 3 or "dynamic" in name or "add" in plain.removeprefix("add"):
            raise NotImplementedError(f"quantized::{name} is not supported")
        *operands, scale, zero = args
        result = levels if scale is None else _Levels(float(scale), int(zero), levels.dtype)
        return self._rounded(activate(function(*operands)), result)


def _in_order(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if not kwargs:
        return list(args)
    schema = getattr(func, "_schema", None) or func.default._schema
    return [*args, *(kwargs[argument.name] for argument in schema.arguments if argument.name in kwargs)]


def _weights(packed: Packed) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A layer's weights, as fake quantisation of their values, and its bias."""
    with without_modes():
        weights, bias = packed().unpack()
        bias = None if bias is None else bias.detach()
        if not weights.is_quantized:
            return weights, bias
        values = weights.dequantize().contiguous()
        if weights.qscheme() == torch.per_tensor_affine:
            scale, zero, axis = torch.tensor(weights.q_scale()), torch.tensor(weights.q_zero_point()), None
        else:
            scale, zero = weights.q_per_channel_scales().float(), weights.q_per_channel_zero_points().int()
            axis = weights.q_per_channel_axis()
        low, high = _RANGES[weights.dtype]
    return fake_quantise(values, scale, zero, axis, low, high), bias


def _linear(x: torch.Tensor, packed: Packed) -> torch.Tensor:
    return F.linear(x, *_weights(packed))


def _dynamic_linear(x: torch.Tensor, packed: Packed, reduce_range: bool = False) -> torch.Tensor:
    """The input is quantised for the range that it has in this call."""
    most = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = ((high - low) / most).clamp(min=torch.finfo(torch.float32).tiny)
    zero = (-low / scale).round().clamp(0, 255)
    weights, bias = _weights(packed)
    product = F.linear(((x / scale).round() + zero).clamp(0, 255) - zero, weights) * scale
    return product if bias is None else product + bias


def _convolution(x: torch.Tensor, packed: Packed) -> torch.Tensor:
    weights, bias = _weights(packed)
    with without_modes():
        layer = packed()
        sizes = [layer.stride(), layer.padding(), layer.dilation(), layer.output_padding()]
        is_transposed, groups = layer.transpose(), layer.groups()
    if x.dim() == 3:  # it is packed as a 2-D convolution
        weights, sizes = weights.squeeze(2), [each[-1:] for each in sizes]
    stride, padding, dilation, output_padding = sizes
    return torch.convolution(x, weights, bias, stride, padding, dilation, is_transposed, output_padding, groups)


def _batch_norm(x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> torch.Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "cat", "matmul", "mul", "sigmoid", "softmax")},
    **{name: getattr(F, name) for name in ("celu", "group_norm", "hardswish", "layer_norm")},
    **dict.fromkeys(("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm),
    "elu": torch.ops.aten.elu,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    "leaky_relu": lambda x, slope, in_place: F.leaky_relu(x, slope),
    "linear": _linear,
}
