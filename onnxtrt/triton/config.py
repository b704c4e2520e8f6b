"""The text of a model's `config.pbtxt`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from google.protobuf.text_encoding import CEscape

TYPES = {"bool": "BOOL", "float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"} | {
    f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_QUEUE_DELAY = 100  # microseconds for which a request waits for others to join it


@dataclasses.dataclass(frozen=True)
class Tensor:
    """`dims` has -1 for a size that varies, and includes the batch."""

    name: str
    dtype: str
    dims: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Config:
    """`max_batch` is 0 if requests are not joined. `warm_up` has a request, of one row if they are, and its files."""

    name: str
    is_plan: bool
    max_batch: int
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    warm_up: Mapping[str, tuple[np.ndarray, str]]

    def __str__(self) -> str:
        lines = [
            f"name: {_quoted(self.name)}",
            'platform: "tensorrt_plan"' if self.is_plan else 'backend: "python"',
            f"max_batch_size: {self.max_batch}",
            *(f"input {{ {self._declaration(tensor)} }}" for tensor in self.inputs),
            *(f"output {{ {self._declaration(tensor)} }}" for tensor in self.outputs),
            # Without a list of GPUs, the count is for each of them. KIND_AUTO takes the CPU only if there is none.
            f"instance_group {{ count: 1 kind: {'KIND_GPU' if self.is_plan else 'KIND_AUTO'} }}",
        ]
        if self.max_batch:
            lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {_QUEUE_DELAY} }}")
        return "\n".join([*lines, *self._warm_up(), ""])

    def _declaration(self, tensor: Tensor) -> str:
        """Triton has no tensors without dimensions: it takes one element, and in a batch drops that axis."""
        dims = list(tensor.dims[bool(self.max_batch) :])
        text = f"name: {_quoted(tensor.name)} data_type: TYPE_{TYPES[tensor.dtype]} dims: {dims or [1]}"
        return text if dims or not self.max_batch else f"{text} reshape {{ shape: [] }}"

    def _warm_up(self) -> Iterator[str]:
        yield 'model_warmup {\n  name: "sample"\n  batch_size: 1'
        for name, (array, file) in self.warm_up.items():
            dims = list(array.shape[bool(self.max_batch) :]) or [1]
            data = f"input_data_file: {_quoted(file)}" if array.size else "zero_data: true"
            value = f"data_type: TYPE_{TYPES[array.dtype.name]} dims: {dims} {data}"
            yield f"  inputs {{ key: {_quoted(name)} value {{ {value} }} }}"
        yield "}"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
