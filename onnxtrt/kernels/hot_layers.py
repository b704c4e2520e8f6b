"""Whole layers for which another kernel may beat TensorRT's. Each node names the kernel that won its race."""

from __future__ import annotations

import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.kernels.registry import OWN_DOMAIN, Ints, kernel

CUBLAS, CUDNN, CUDNN_FUSED, PYTORCH, TRITON = "cuBLASLt", "cuDNN", "cuDNN with its ReLU", "PyTorch", "Triton"
CONVOLUTION, ATTENTION, GROUP_NORM = "Convolution", "Attention", "GroupNorm"
LINEAR, LINEAR_GELU = "Linear", "LinearGelu"
# The order in which each kernel wants the axes of a convolution's weight in memory.
WEIGHT_ORDERS = {CUDNN: (0, 2, 3, 1), CUDNN_FUSED: (0, 2, 3, 1), TRITON: (1, 2, 3, 0)}
INSTALLED = {CUBLAS, CUDNN, CUDNN_FUSED, PYTORCH, *([TRITON] if importlib.util.find_spec("triton") else [])}


@kernel(f"{OWN_DOMAIN}.{CONVOLUTION}", floats=True, choice=INSTALLED)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    choice: str,
    group: int,
    pads: Ints,
    relu: int,
    strides: Ints,
) -> Tensor:
    """The result has its channels last in memory, and so should `x`. `weight` is in the kernel's order."""
    if choice == TRITON:
        from onnxtrt.kernels.depthwise import depthwise

        return depthwise(x.permute(0, 2, 3, 1), weight[0], bias, strides, pads, bool(relu)).permute(0, 3, 1, 2)
    x, weight = x.contiguous(memory_format=torch.channels_last), weight.permute(0, 3, 1, 2)
    if choice == CUDNN_FUSED:
        return torch.cudnn_convolution_relu(x, weight, bias, strides, pads, (1, 1), group)
    result = F.conv2d(x, weight, bias, strides, pads, groups=group)
    return result.relu_() if relu else result


@kernel(f"{OWN_DOMAIN}.{GROUP_NORM}", floats=True, choice=INSTALLED)
def group_norm(x: Tensor, affine: Tensor, *, choice: str, activation: str, epsilon: float, groups: int) -> Tensor:
    """The result has its channels last in memory, and so should `x`. `affine` has the scales, and then the shifts."""
    from onnxtrt.kernels.group_norm import normalize

    return normalize(x.permute(0, 2, 3, 1), affine, groups, epsilon, activation).permute(0, 3, 1, 2)


@kernel(f"{OWN_DOMAIN}.{LINEAR}", floats=True, choice=INSTALLED)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, choice: str, relu: int) -> Tensor:
    """`weight` is [output, input]. The bias and a ReLU, which needs one, are the product's epilogue."""
    rows = x.flatten(0, -2)
    rows = torch._addmm_activation(bias, rows, weight.T) if relu and bias is not None else F.linear(rows, weight, bias)
    return rows.unflatten(0, x.shape[:-1])


@kernel(f"{OWN_DOMAIN}.{LINEAR_GELU}", floats=True, choice=INSTALLED)
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, *, choice: str) -> Tensor:
    """`weight` is [output, input]. The GELU, with tanh, is the product's epilogue. No public function asks for it."""
    rows = torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True)
    return rows.unflatten(0, x.shape[:-1])


@kernel(f"{OWN_DOMAIN}.{ATTENTION}", floats=True, choice=INSTALLED)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None = None,
    kept: Tensor | None = None,
    *,
    choice: str,
    is_causal: int,
    scale: float,
    transposed_key: int,
    hidden: float = 0.0,
) -> Tensor:
    """All are [batch, head, token, feature]. Keys and values may have fewer heads. Only Triton's takes the masks."""
    operands = query, key.mT if transposed_key else key, value
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in operands)
    if choice == TRITON:
        from onnxtrt.kernels.flash_attention import attend

        return attend(query, key, value, scale, bool(is_causal), visible, hidden, kept)
    if choice == CUDNN:
        fused = torch.ops.aten._scaled_dot_product_cudnn_attention  # the public way to choose it affects every thread
        return fused(query, key, value, None, False, is_causal=bool(is_causal), scale=scale)[0]
    grouped = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, is_causal=bool(is_causal), scale=scale, enable_gqa=grouped)
