"""Counting what PyTorch computes, in the units of `core.flops`.

torch's own FlopCounterMode leaves out elementwise operators, the CPU's attention, recurrent and fused transformer
kernels, and all that a custom operator does. Only its formulas are used here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from onnxtrt.core.tensors import tensor_leaves
from onnxtrt.fx.memory import is_dense

# Kernels that are written in other operators, which are counted instead.
_FUSED = frozenset({"_native_multi_head_attention", "_transformer_encoder_layer_fwd", "_trilinear"})
_FREE = frozenset({"_lazy_clone", "_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"})
_LOOKUPS = frozenset({"embedding", "gather", "index", "index_select", "take"})
_SPARSE_PRODUCTS = frozenset({"_sparse_addmm", "addmm", "mm"})
_FACTORISATIONS = (
    *("_linalg_det", "_linalg_eigh", "_linalg_slogdet", "_linalg_solve_ex", "_linalg_svd", "linalg_cholesky_ex"),
    *("linalg_eig", "linalg_inv_ex", "linalg_lstsq", "linalg_lu_factor_ex", "linalg_matrix_exp", "linalg_qr"),
)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrence(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> int:
    return math.prod(x.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


_MULTIPLY_ADDS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mkldnn_rnn_layer": lambda x, first, second, *_: _recurrence(x, [first, second]),
    "_cudnn_rnn": lambda x, weights, *_: _recurrence(x, weights),
    "_addmm_activation": lambda _, left, right: left.numel() * right.shape[-1],
    "addbmm": lambda _, left, right: left.numel() * right.shape[-1],
    "_int_mm": lambda left, right: left.numel() * right.shape[-1],
    "_cdist_forward": lambda left, right, *_: left.numel() * right.shape[-2],
    "mv": lambda matrix, _: matrix.numel(),
    "addmv": lambda _, matrix, vector: matrix.numel(),
    **dict.fromkeys(_FACTORISATIONS, lambda matrix, *_: matrix.numel() * min(matrix.shape[-2:])),
}


class FlopCounter(TorchDispatchMode):
    """Adds to `flops` what runs inside its `with` block.

    `written` counts the elements of all results, and `largest` those of the largest. Attention's scores count as a
    result, since ONNX Runtime holds them even where PyTorch does not.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0
        self.written = self.largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "higher_order":
            return self._control_flow(func, args, kwargs)
        before, name = self.flops, func.overloadpacket.__name__.removesuffix("_")
        inputs = tensor_leaves((args, kwargs))
        with self:
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
            if (func.namespace != "aten" or name in _FUSED) and inputs and all(map(is_dense, inputs)):
                backend = torch.DispatchKey.CUDA if any(item.is_cuda for item in inputs) else torch.DispatchKey.CPU
                result = func.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        is_query = isinstance(result, bool | int | float)
        if self.flops > before or func.is_view or is_query or name in _FREE:
            return result
        are_dense = all(map(is_dense, inputs))
        sizes = [item.numel() for item in tensor_leaves(result) if item.layout is torch.strided]
        if are_dense and name.startswith("_scaled_dot_product"):
            sizes.append(math.prod(args[0].shape[:-1]) * args[1].shape[-2])
        self.written, self.largest = self.written + sum(sizes), max(self.largest, *sizes, 0)
        if are_dense and name in _MULTIPLY_ADDS:
            self.flops += 2 * _MULTIPLY_ADDS[name](*args)
        elif are_dense and func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        elif name in _SPARSE_PRODUCTS and (sparse := [item for item in inputs if item.layout is not torch.strided]):
            self.flops += 2 * sparse[0]._nnz() * result.shape[-1]
        else:
            touched = tensor_leaves(result) + ([] if name in _LOOKUPS else inputs)
            self.flops += max((item.numel() for item in touched if item.layout is torch.strided), default=0)
        return result

    def _control_flow(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A mode does not see into the functions that such an operator runs, unless it runs them itself."""
        if func is torch.ops.higher_order.cond:
            test, then, otherwise, operands = args
            with self:
                return (then if test else otherwise)(*operands)
        if func is torch.ops.higher_order.while_loop:
            test, step, carried, others = args
            with self:
                while test(*carried, *others):
                    carried = step(*carried, *others)
            return tuple(carried)
        return func(*args, **kwargs)
