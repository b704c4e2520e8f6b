"""The stages of a conversion as Polygraphy runners."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
from onnx import helper
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.datatype import DataType

from onnxtrt.core.network import Feed
from onnxtrt.core.signature import Signature
from onnxtrt.samples.sizes import Space


class Runner(BaseRunner):
    """A stage that computes its results with `run`, for the inputs that `signature` describes."""

    def __init__(self, name: str, signature: Signature, run: Callable[[Feed], Feed]) -> None:
        super().__init__(name)
        self._signature, self._run = signature, run

    def get_input_metadata_impl(self) -> TensorMetadata:
        # Polygraphy's data loader generates the minimum shapes, so those must meet the model's conditions too.
        space = Space(self._signature, {spec.name: spec.opt for spec in self._signature.inputs})
        smallest, metadata = space.shapes(space.nearest(space.low) or space.opt), TensorMetadata()
        for spec in self._signature.inputs:
            dtype = DataType.from_dtype(helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), "onnx")
            shape = [low if low == high else -1 for low, high in zip(spec.low, spec.high, strict=True)]
            metadata.add(spec.name, dtype, shape, smallest[spec.name], spec.high)
        return metadata

    def infer_impl(self, feed_dict: Feed) -> Feed:
        start = time.perf_counter()
        results = self._run(feed_dict)
        self.inference_time = time.perf_counter() - start
        return results
