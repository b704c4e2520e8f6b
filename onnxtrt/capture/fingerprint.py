"""What a saved model keeps of its source, to tell whether the object that it is loaded into is the same."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.trials import as_feed
from onnxtrt.core.network import Feed, raw_bytes
from onnxtrt.core.program import Part
from onnxtrt.core.tensors import as_tensors, dtype_name, to_numpy
from onnxtrt.core.tolerances import TOLERANCES
from onnxtrt.errors import InputError
from onnxtrt.fx.memory import is_dense
from onnxtrt.runtime.calling.layout import as_real
from onnxtrt.runtime.calling.python import PythonConvention
from onnxtrt.runtime.part import BuiltPart

_SAMPLES = 64  # of each result
_MOST_MOVED = 0.1  # of them, since on another device a near-tie may go the other way
_WAY_OUT = "Give the model that the file was made from, or convert this one."


def fingerprint(modules: Mapping[str, torch.nn.Module], weights: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """The class of each module, and a checksum of each weight."""
    return {
        "modules": {name: type(module).__name__ for name, module in modules.items()},
        "weights": {name: _summary(tensor) for name, tensor in weights.items()},
    }


def with_results(found: Mapping[str, Any], parts: Iterable[Part]) -> dict[str, Any]:
    """A fingerprint as it is saved, with some of PyTorch's results for each part's sample."""
    return {**found, "results": {part.name: _samples(part.trials[0].expected or {}) for part in parts}}


def check_same(
    saved: Mapping[str, Any], modules: Mapping[str, torch.nn.Module], weights: Mapping[str, torch.Tensor]
) -> None:
    found = fingerprint(modules, weights)
    for kind in ("modules", "weights"):
        for name in {**saved[kind], **found[kind]}:
            if (then := saved[kind].get(name, "absent")) != (now := found[kind].get(name, "absent")):
                where = f"'{name}'" if name else "the model"
                raise InputError(f"`into` has other {kind} than the file: {where} is {now}, not {then}. {_WAY_OUT}")


def check_behaviour(saved: Mapping[str, Any], part: BuiltPart, start: Sandbox) -> None:
    """Code or settings that have changed show in no weight."""
    found, name = results_on(start, part, part.feeds[0]), f"'{part.name}'" if part.name else "`into`"
    if found is None:
        raise InputError(f"{name} fails on the call that the file was made with. {_WAY_OUT}")
    for output, samples in _samples(found).items():
        then, now = (np.array(x, float) for x in (saved["results"][part.name].get(output, samples), samples))
        limit = TOLERANCES["bf16" if found[output].itemsize < 4 else "fp32"] * np.abs(then).max(initial=0)
        if then.shape == now.shape and (np.abs(now - then) > limit).mean() > _MOST_MOVED:
            raise InputError(
                f"{name} has the file's weights, but gives another '{output}', so its code or settings have changed. "
                f"{_WAY_OUT}"
            )


def results_on(sandbox: Sandbox, part: Part | BuiltPart, feed: Feed) -> Feed | None:
    """A module's results as the outputs of its part, state aside. None if it refuses the call or returns others."""
    convention, carried = part.convention, {state.input for state in part.state}
    assert isinstance(convention, PythonConvention)
    tensors = as_tensors({name: array for name, array in feed.items() if name not in carried})
    if (run := sandbox.attempt(convention.parameters, tensors)) is None:
        return None
    try:
        return as_feed(convention.outputs(run.result, *convention.parameters.split(run.arguments)))
    except InputError:
        return None


def _summary(tensor: torch.Tensor) -> str:
    form = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
    if not is_dense(tensor) or tensor.is_meta:
        return form
    return f"{form} with checksum {zlib.crc32(raw_bytes(to_numpy(as_real(tensor.detach())))):08x}"


def _samples(results: Feed) -> dict[str, list[float]]:
    floats = {
        name: array.reshape(-1) for name, array in results.items() if array.dtype.kind not in "biuc" and array.size
    }
    spread = {name: flat[np.linspace(0, flat.size - 1, _SAMPLES).astype(int)] for name, flat in floats.items()}
    return {name: np.nan_to_num(values.astype(float), posinf=0, neginf=0).tolist() for name, values in spread.items()}
