"""The memory behind a tensor: which it is, and whether it may have been written."""

import torch

# The mark of a lazy clone. PyTorch clears it when it hands out a pointer that can write. Nothing public tells of that.
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """The clone is dropped at once, so the memory has one owner and is never copied."""
    torch._lazy_clone(tensor)


def storage_address(tensor: torch.Tensor) -> int:
    """Identifies a storage. `data_ptr` would not: it is 0 for empty and fake ones, and it clears the mark above."""
    return tensor.untyped_storage()._cdata


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
