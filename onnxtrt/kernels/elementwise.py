"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.kernels.registry import TYPES, Unsupported, kernel

_OF_FLOATS: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: getattr(torch, name.lower())
        for name in "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal Round Sigmoid Sin Sinh"  # noqa: SIM905
        " Sqrt Tan Tanh".split()
    },
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "BitwiseNot": torch.bitwise_not,
    "IsNaN": torch.isnan,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Relu": torch.relu,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Xor": torch.logical_xor,
}
_VARIADIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Sum": torch.add,
}


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(a, b)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(function, operands)


for _table, _with_signature in ((_OF_FLOATS, _unary), (_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _function in _table.items():
        kernel(_name, floats=_table is _OF_FLOATS)(_with_signature(_function))  # type: ignore[arg-type]

kernel("Celu")(lambda x, *, alpha=1.0: F.celu(x, alpha))
kernel("Elu")(lambda x, *, alpha=1.0: F.elu(x, alpha))
kernel("Gelu")(lambda x, *, approximate="none": F.gelu(x, approximate=approximate))
kernel("HardSigmoid")(lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1))
kernel("LeakyRelu")(lambda x, *, alpha=0.01: F.leaky_relu(x, alpha))
kernel("Mean")(lambda *operands: functools.reduce(torch.add, operands) / len(operands))
kernel("PRelu")(lambda x, slope: torch.where(x > 0, x, x * slope))
kernel("Selu")(lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * F.elu(x, alpha))
kernel("Sign")(lambda x: torch.where(x.isnan(), x, x.sign()))
kernel("Swish")(lambda x, *, alpha=1.0: x * torch.sigmoid(alpha * x))
kernel("ThresholdedRelu")(lambda x, *, alpha=1.0: torch.where(x > alpha, x, 0))
kernel("Where")(lambda condition, a, b: torch.where(condition, a, b))


@kernel("Div")
def div(a: Tensor, b: Tensor, *, checked: bool) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, _divisor(b, checked), rounding_mode="trunc")


@kernel("Mod")
def mod(a: Tensor, b: Tensor, *, checked: bool, fmod: int = 0) -> Tensor:
    return (torch.fmod if fmod else torch.remainder)(a, b if b.is_floating_point() else _divisor(b, checked))


def _divisor(b: Tensor, checked: bool) -> Tensor:
    """On a GPU, PyTorch divides an integer by zero without complaint."""
    if checked and not b.all():
        raise ZeroDivisionError("an integer is divided by zero")
    return b


@kernel("Pow")
def power(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point() and (a.dtype == b.dtype or a.itemsize >= 4):
        return torch.pow(a, b.to(a.dtype))
    if a.is_floating_point() or b.is_floating_point():
        result = torch.pow(a.double(), b.double())
        # On a GPU an exact power such as 9 ** 0.5 may be a last bit short, and would be cut to the integer below.
        return convert(torch.where(torch.isclose(result, result.round(), 2**-51, 0), result.round(), result), a.dtype)
    return torch.pow(a, b).to(a.dtype)


@kernel("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """A missing bound is the largest finite number, so that an infinity does not pass."""
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    low, high = (bound.reshape(()) if isinstance(bound, Tensor) else bound for bound in (min, max))
    return x.clamp_min(limits.min if low is None else low).clamp_max(limits.max if high is None else high)


@kernel("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@kernel("Cast", to=TYPES)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, TYPES[to])


@kernel("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if like.dtype not in TYPES.values():
        raise Unsupported(f"there is no cast to {like.dtype}")
    return convert(x, like.dtype)


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A float that an integer cannot hold becomes what x86 makes of it. A GPU would saturate."""
    if not x.is_floating_point() or dtype.is_floating_point or dtype == torch.bool:
        return x.to(dtype)
    wide = torch.int64 if dtype == torch.int64 else torch.int32
    x, lowest = x if x.itemsize >= 4 else x.float(), torch.iinfo(wide).min
    return torch.where(x.abs() < -float(lowest), x.to(wide), lowest).to(dtype)
