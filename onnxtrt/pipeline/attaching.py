"""Attaching saved engines to the user's own Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.capture.eager.encoders import keep_padding_zero
from onnxtrt.capture.entry import as_module, model_device
from onnxtrt.capture.fingerprint import check_behaviour, check_same
from onnxtrt.capture.hosting.host import PythonHost
from onnxtrt.capture.weights import skeleton_of, weights_of
from onnxtrt.core.options import Options
from onnxtrt.errors import InputError
from onnxtrt.pipeline.job import open_job
from onnxtrt.pipeline.original import PyTorchOriginal
from onnxtrt.pipeline.parts import recaptured, sandbox_for
from onnxtrt.pipeline.rebuilding import rebuild
from onnxtrt.runtime.archive import SavedModel
from onnxtrt.runtime.calling.saved_calls import AbsentCall
from onnxtrt.runtime.model import ConvertedModel
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.runtime.restoring import open_runner, with_current_engines


def attach(contents: SavedModel, into: Any) -> ConvertedModel:
    """For a file that `convert` made."""
    assert contents.source is not None
    module = copy_model(as_module(into), None, share_weights=True)
    check_same(contents.source, dict(module.named_modules()), weights_of(module))
    contents = completed(contents, {part.name: module.get_submodule(part.name) for part in contents.parts})
    contents, target = with_current_engines(contents, rebuild)
    runners, host = [open_runner(part, target) for part in contents.parts], None
    assert contents.source is not None
    if "host" in contents.source:
        host = PythonHost.from_dict(contents.source["host"], module, model_device(module, ()))
        host.attach({runner.part.name: runner for runner in runners})
    original = PyTorchOriginal(contents.source, skeleton_of(module), host)
    return ConvertedModel(runners, host, contents.report, target, contents.tolerance, original)


def completed(contents: SavedModel, modules: Mapping[str, torch.nn.Module]) -> SavedModel:
    """With each part checked against its module, and given the calls of Python that the file could not hold."""
    assert contents.source is not None
    parts: list[BuiltPart] = []
    with open_job(contents.report.model, Options(), torch.device("cpu")) as job, torch.inference_mode(False):
        for part in contents.parts:
            start = sandbox_for(job, modules[part.name], share_weights=not part.state)
            keep_padding_zero(start.model)
            start.use_gpu({})
            check_behaviour(contents.source, part, start)
            absent = {key: call for key, call in part.calls.items() if isinstance(call, AbsentCall)}
            found = recaptured(job, modules[part.name], part).calls if absent else {}
            if gone := [call.name for key, call in absent.items() if key not in found]:
                raise InputError(f"`into` no longer calls {gone[0]}. Give the model that the file was made from.")
            parts.append(dataclasses.replace(part, calls={**part.calls, **{key: found[key] for key in absent}}))
    return contents.with_parts(parts)
