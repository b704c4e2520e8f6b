"""The stages of a conversion as Polygraphy runners."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import numpy as np
from onnx import helper
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.datatype import DataType

from onnxtrt.core.network import Feed
from onnxtrt.core.signature import Signature
from onnxtrt.errors import InputError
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


class RecordedRunner(Runner):
    """A stage that has run already, as PyTorch has by the time of any check. `calls` are (inputs, results)."""

    def __init__(self, name: str, signature: Signature, calls: Iterable[tuple[Feed, Feed]]) -> None:
        super().__init__(name, signature, self._look_up)
        self._calls = list(calls)

    def _look_up(self, feed: Feed) -> Feed:
        # Identity goes first, because a model with state gives different results for equal inputs.
        for matches in (lambda known: known is feed, lambda known: _equal(known, feed)):
            for known, results in self._calls:
                if matches(known):
                    return results
        raise InputError(f"{self.name} was not run on these inputs. Give one of the inputs that were recorded.")


def _equal(first: Feed, second: Feed) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[n], second[n], equal_nan=True) for n in first)
