"""Moving values between NumPy and PyTorch, including the types that NumPy has only through ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import torch
from torch.utils._pytree import tree_leaves

from onnxtrt.core.network import Feed

_EXTRA_TYPES = {
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
    torch.float8_e4m3fn: np.dtype(ml_dtypes.float8_e4m3fn),
    torch.float8_e5m2: np.dtype(ml_dtypes.float8_e5m2),
}
_CARRIERS = {1: (torch.uint8, np.uint8), 2: (torch.int16, np.int16)}


def tensor_leaves(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def dtype_name(dtype: torch.dtype) -> str:
    """The name that both NumPy and PyTorch use, such as `float32`."""
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"PyTorch has no type {name}")
    return dtype


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """May share memory with a CPU tensor."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype in _EXTRA_TYPES:
        return tensor.view(_CARRIERS[tensor.itemsize][0]).numpy().view(_EXTRA_TYPES[tensor.dtype])
    return tensor.numpy()


def to_torch(array: np.ndarray) -> torch.Tensor:
    """May share memory with the array."""
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
    if array.dtype in _EXTRA_TYPES.values():
        return torch.from_numpy(array.view(_CARRIERS[array.itemsize][1])).view(torch_dtype(array.dtype.name))
    return torch.from_numpy(array)


def as_tensors(feed: Feed) -> dict[str, torch.Tensor]:
    return {name: to_torch(array).reshape(array.shape) for name, array in feed.items()}


def declared_dtype(value: onnx.ValueInfoProto) -> torch.dtype | None:
    """None for what is not a tensor of a type that PyTorch has."""
    code = value.type.tensor_type.elem_type
    dtype = getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(code).name, None) if code else None
    return dtype if isinstance(dtype, torch.dtype) else None
