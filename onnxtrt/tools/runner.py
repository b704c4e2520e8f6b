"""A converted model as a runner for the user's own Polygraphy scripts."""

from __future__ import annotations

import os

import numpy as np
import torch
from polygraphy.backend.base import BaseRunner

from onnxtrt.core.files import PathLike
from onnxtrt.core.network import Feed
from onnxtrt.core.signature import Signature
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.arrays import as_feed
from onnxtrt.runtime.loading import load
from onnxtrt.runtime.model import ConvertedModel
from onnxtrt.validating.runners import Runner


def polygraphy_runner(model: ConvertedModel | PathLike, name: str = "onnxtrt") -> BaseRunner:
    """A Polygraphy runner for a converted model or a `.onnxtrt` file, to pass to `Comparator.run`.

    Inputs and outputs have the names that the report lists. A model with state carries it from one `infer` to the
    next, and is reset when the runner is activated. Outputs of a type that NumPy lacks come back as float32.
    """
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if not isinstance(model, ConvertedModel):
        raise InputError(f"got a {type(model).__name__}. Give what onnxtrt.convert returns, or a .onnxtrt file.")
    if model._hosts:
        raise InputError(
            "part of this model stays in Python, so it has no fixed list of inputs and outputs for Polygraphy. "
            "Convert its submodules one by one, and make a runner for each."
        )
    return _ModelRunner(name, model)


class _ModelRunner(Runner):
    def __init__(self, name: str, model: ConvertedModel) -> None:
        part = model._runners[0].part
        state = {item.input for item in part.state}
        specs = tuple(spec for spec in part.signature.inputs if spec.name not in state)
        super().__init__(name, Signature(specs, part.signature.conditions), self._call)
        self._model, self._convention = model, part.convention
        self._dtypes = {spec.name: np.dtype(spec.dtype) for spec in specs}

    def activate_impl(self) -> None:
        self._model.reset_state()

    def _call(self, feed: Feed) -> Feed:
        # `as_feed` copies: the model may write into its arguments, and the next runner gets the same arrays.
        inputs = {name: to_torch(array) for name, array in as_feed(feed, self._dtypes).items()}
        args, kwargs = self._convention.arguments(inputs)
        outputs = self._convention.outputs(self._model(*args, **kwargs), args, kwargs)
        return {name: _plain_array(tensor) for name, tensor in outputs.items()}


def _plain_array(tensor: torch.Tensor) -> np.ndarray:
    array = to_numpy(tensor)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
