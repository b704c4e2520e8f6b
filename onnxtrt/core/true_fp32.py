"""Computing references on a GPU: when that pays, and how to keep its arithmetic exact."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# With fewer bytes of weights and inputs, the CPU is done before the GPU's libraries have loaded.
LEAST_BYTES = 2**22


@contextlib.contextmanager
def true_fp32() -> Iterator[None]:
    """Turns TF32 off, which PyTorch uses for convolutions by default, and with it cuDNN's search for kernels."""
    backends: Any = torch.backends
    settings = [
        (kind, "fp32_precision", "ieee") for kind in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    ]
    with contextlib.ExitStack() as undo:
        for holder, name, value in (*settings, (backends.cudnn, "benchmark", False)):
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield
