"""A call as JSON and back. What is read is untrusted: it can only name an operator that is already registered."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload

from onnxtrt.core.program import Call
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.runtime.calling.calls import Extent, Slot, TorchCall, written_arguments
from onnxtrt.runtime.calling.operators import find_operator, full_name

_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS = {str(item): item for item in vars(torch).values() if isinstance(item, _CONSTANT_TYPES)}
_KINDS = ("tensor", "complex", "number")
_SIDE_EFFECT_NAMESPACES = re.compile(
    r"prim|profiler|debug\w*|inductor|export|streams|fsdp|symm_mem|rngprims|static_runtime|\w*c10d\w*|_dtensor|video_reader"
)
_SIDE_EFFECT_WORDS = {
    *("file", "filename", "filepath", "path", "url", "uri", "command", "save", "load", "read", "write", "open"),
    *("print", "backward", "seed", "cache", "stream", "rpc", "opaque"),
}


@dataclasses.dataclass(frozen=True)
class AbsentCall:
    """Python that a file cannot hold. Loading finds it again in the user's own model."""

    name: str
    reason: str

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        raise ConversionError(f"{self.name} is not in the saved model: load it with `into`")


def needs_source(call: Call) -> bool:
    """Whether it is arbitrary Python, takes some, or may have side effects."""
    if not isinstance(call, TorchCall) or not isinstance(call.target, OpOverload):
        return True
    try:
        _encode([call.args, list(call.kwargs.values())])
    except TypeError:
        return True
    return _may_have_side_effects(call.target)


def call_to_dict(call: Call) -> dict[str, Any]:
    assert isinstance(call, TorchCall)
    if needs_source(call):
        return {"python": call.name, "reason": call.reason}
    assert isinstance(call.target, OpOverload)
    args, kwargs = _encode(call.args), {name: _encode(item) for name, item in call.kwargs.items()}
    shapes = call.shapes and [[extent and dataclasses.asdict(extent) for extent in shape] for shape in call.shapes]
    return {
        "operator": full_name(call.target),
        "module": _module_of(call.target),
        "args": args,
        "kwargs": kwargs,
        "shapes": shapes,
        "reason": call.reason,
    }


def call_from_dict(data: Any) -> TorchCall | AbsentCall:
    """The inverse of `call_to_dict`. Imports and evaluates nothing."""
    try:
        if "python" in data:
            return AbsentCall(str(data["python"]), str(data["reason"]))
        operator = _operator(data["operator"], data["module"])
        args, kwargs = tuple(_decode(data["args"])), {str(name): _decode(item) for name, item in data["kwargs"].items()}
        shapes = None if data["shapes"] is None else tuple(tuple(map(_extent, shape)) for shape in data["shapes"])
        call = TorchCall(operator._schema.name, operator, args, kwargs, str(data["reason"]), shapes=shapes)
        if [slot.index for slot in call.slots] != list(range(len(call.slots))):
            raise ValueError("its inputs are out of order")
        return dataclasses.replace(call, written=written_inputs(call))
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"a saved PyTorch call is damaged ({error!r:.80}): convert the model again") from None


def written_inputs(call: TorchCall) -> tuple[int, ...]:
    """The inputs that the operator's schema says it writes."""
    written = written_arguments(call.target, call.args, call.kwargs)
    items = [item for entry in written for item in (entry if isinstance(entry, (list, tuple)) else [entry])]
    return tuple(item.index for item in items if isinstance(item, Slot))


def _operator(name: str, module: str) -> OpOverload:
    if not re.fullmatch(r"\w+::\w+\.\w+", name, re.ASCII) or not re.fullmatch(r"[\w.]+", module):
        raise ValueError("it names no operator")
    operator = find_operator(name)
    if not isinstance(operator, OpOverload):
        raise InputError(
            f"the saved model calls {name.removesuffix('.default')}, which is not registered: "
            f"import {module} before loading it (on the command line, --import {module})"
        )
    if _may_have_side_effects(operator):
        raise InputError(f"the saved model calls {name}, which may have side effects: convert the model again")
    return operator


def _may_have_side_effects(operator: OpOverload) -> bool:
    """Whether it may do more than compute tensors. A third party's operator can be judged only by its schema."""
    schema = operator._schema
    names = [schema.name.partition("::")[2]]
    names += [argument.name for argument in schema.arguments if "str" in str(argument.type)]
    builtin = operator.namespace in ("aten", "prims")
    takes_text_only = len(names) > 1 and not any("Tensor" in str(argument.type) for argument in schema.arguments)
    words = {word for name in names for word in name.lower().split("_")}
    return bool(
        _SIDE_EFFECT_NAMESPACES.fullmatch(operator.namespace)
        or not torch._C._dispatch_has_kernel(operator.name())
        or words & (_SIDE_EFFECT_WORDS if builtin or len(names) > 1 else {"file", "print", "save"})
        or takes_text_only
        or (builtin and schema.is_mutable)
        or not (schema.returns or schema.is_mutable)
    )


def _module_of(operator: OpOverload) -> str:
    """The module that registers an operator. A compiled extension leaves only its namespace to go by."""
    if definition := OPDEFS.get(operator.name()):
        return definition._init_fn.__module__
    return "torch" if operator.namespace == "aten" else operator.namespace


def _encode(item: Any) -> Any:
    if item is None or isinstance(item, (bool, int, str)):
        return item
    if isinstance(item, (list, tuple)):
        return [_encode(entry) for entry in item]
    if isinstance(item, Slot):
        return {item.kind: item.index}
    if isinstance(item, float):
        return {"float": repr(float(item))}  # JSON has no infinities
    if isinstance(item, complex):
        return {"imaginary": repr(item)}
    if isinstance(item, torch.device):
        return {"device": None}
    if isinstance(item, _CONSTANT_TYPES):
        return {"constant": str(item)}
    raise TypeError(type(item).__name__)


def _decode(item: Any) -> Any:
    if isinstance(item, list):
        return [_decode(entry) for entry in item]
    if not isinstance(item, dict):
        return item
    ((kind, value),) = item.items()
    if kind in _KINDS:
        return Slot(int(value), kind)
    readers: dict[str, Any] = {
        "float": float,
        "imaginary": complex,
        "device": lambda _: torch.device("cpu"),
        "constant": _CONSTANTS.__getitem__,
    }
    return readers[kind](value)


def _extent(data: Any) -> Extent | None:
    if data is None:
        return None
    if int(data["divisor"]) < 1 or len(data["factors"]) > 2:
        raise ValueError("an output size is invalid")
    return Extent(tuple(map(int, data["factors"])), int(data["scale"]), int(data["offset"]), int(data["divisor"]))
