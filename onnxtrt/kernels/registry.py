"""The table of kernels, and what they all share: reading attributes and placing operands.

A kernel is a function whose positional parameters are the operator's inputs. Attributes are passed by name, so one
parameter serves both the attribute of an early opset and the input that replaced it. A node with an attribute or an
input for which the function has no parameter has no kernel.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeVar

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from onnxtrt.core.tensors import to_torch

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = list[int]

TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}
OWN_DOMAIN = "onnxtrt.kernels"  # of the nodes that stand for a whole layer, and that only PyTorch runs
VIEWS = ("Reshape", "Slice", "Transpose")  # operators that cost nothing in PyTorch
_CPU = torch.device("cpu")
_OLDEST_OPSET = 7  # earlier ones broadcast by other rules


class Unsupported(NotImplementedError):
    """The kernel cannot do this type, rank or size, although the operator allows it."""


@dataclasses.dataclass(frozen=True)
class _Entry:
    function: Callable[..., Any]
    signature: inspect.Signature
    numbers: Sequence[str]
    since: int
    outputs: int | None
    capturable: bool
    floats: bool
    only: Mapping[str, Container[Any]]


_ENTRIES: dict[str, _Entry] = {}


def kernel(
    operator: str,
    numbers: str = "",
    *,
    since: int = _OLDEST_OPSET,
    outputs: int | None = 1,
    capturable: bool = True,
    floats: bool = False,
    **only: Container[Any],
) -> Callable[[Function], Function]:
    """Register the decorated function for an operator.

    `numbers` names the inputs that it gets as Python numbers or lists. `outputs` is the most that it makes, or None
    for any number. `capturable` says that a CUDA graph can repeat its work, which is not so if it reads its data on
    the host. `floats` says that its first input must be a float. Other keywords give the only values of an attribute
    that it implements.

    A parameter `outputs` gets the number of the node's outputs. `opset`, `checked` and `device` get the arguments of
    `kernel_for`.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        _ENTRIES[operator] = _Entry(function, signature, numbers.split(), since, outputs, capturable, floats, only)
        return function

    return register


class Kernel:
    """One node as a function of its inputs, with None for an omitted one. Results may be views of the inputs.

    The inputs at the positions in `numbers` are read on the host. The others move to the GPU if any of them is there.
    """

    def __init__(self, entry: _Entry, keywords: Mapping[str, Any], inputs: int, outputs: int) -> None:
        names = list(entry.signature.parameters)
        self.numbers = frozenset(index for index, name in enumerate(names[:inputs]) if name in entry.numbers)
        self.capturable = entry.capturable
        self._entry, self._keywords, self._outputs = entry, keywords, outputs

    def takes(self, types: Sequence[int]) -> bool:
        """Whether it can compute in these ONNX types, which are those of the node's inputs."""
        known = all(code in TYPES for code in types)
        return known and (not self._entry.floats or TYPES[types[0]].is_floating_point)

    def __call__(self, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        data = (x for index, x in enumerate(inputs) if x is not None and index not in self.numbers)
        device = next((x.device for x in data if not x.is_cpu), None)
        operands = [
            None if x is None else x.tolist() if index in self.numbers else x if device is None else move(x, device)
            for index, x in enumerate(inputs)
        ]
        if self._entry.floats and inputs[0] is not None and not inputs[0].is_floating_point():
            raise Unsupported(f"the kernel takes floats, not {inputs[0].dtype}")
        try:
            results = self._entry.function(*operands, **self._keywords)
        except NotImplementedError as error:  # PyTorch's own error for a type that an operator lacks
            raise Unsupported(str(error)) from error
        return (results,) if isinstance(results, Tensor) else tuple(results)[: self._outputs]


def kernel_for(node: onnx.NodeProto, opset: int, checked: bool = True, device: torch.device = _CPU) -> Kernel | None:
    """The kernel of a node, or None if its operator or its form is not implemented exactly.

    An index outside its table raises IndexError, and looking for one waits for the GPU. If not `checked`, the caller
    answers for the indices, and a bad one only wraps round, so that it cannot touch other memory. `device` is where
    random numbers are made for a node without inputs.
    """
    entry = _ENTRIES.get(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")
    if entry is None or opset < entry.since:
        return None
    if entry.outputs is not None and any(node.output[entry.outputs :]):
        return None
    try:
        keywords = {attribute.name: _value(attribute) for attribute in node.attribute}
        context = {"opset": opset, "outputs": len(node.output), "checked": checked, "device": device}
        keywords |= {name: value for name, value in context.items() if name in entry.signature.parameters}
        entry.signature.bind(*node.input, **keywords)
    except TypeError:  # there is no such parameter, or PyTorch lacks the type of a tensor among the attributes
        return None
    if any(name in keywords and keywords[name] not in allowed for name, allowed in entry.only.items()):
        return None
    return Kernel(entry, keywords, len(node.input), len(node.output))


def move(x: Tensor, device: torch.device) -> Tensor:
    """`x` on this device. What was broadcast is sent once, and stays broadcast."""
    return x if x.device == device else unbroadcast(x).to(device).expand(x.shape)


def unbroadcast(x: Tensor) -> Tensor:
    """A view with size 1 in the dimensions along which `x` only repeats itself."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())] if 0 in x.stride() else x


def single(value: Any) -> Any:
    """The number in an input that holds one, whatever its rank."""
    while isinstance(value, list):
        (value,) = value
    return value


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        array = numpy_helper.to_array(value)
        return to_torch(array).reshape(array.shape)
    return value.decode() if isinstance(value, bytes) else value
