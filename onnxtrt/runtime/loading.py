"""Opening a saved model, with new engines if the saved ones are for another TensorRT or GPU."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from onnxtrt.errors import InputError
from onnxtrt.report import Report
from onnxtrt.runtime import archive
from onnxtrt.runtime.model import ConvertedModel, Original
from onnxtrt.runtime.part import PartRunner
from onnxtrt.runtime.restoring import open_runner, with_current_engines
from onnxtrt.tensorrt_api import Target


def load(path: archive.File, device: torch.device | str | int | None = None, into: Any = None) -> Any:
    """Open a `.onnxtrt` file, by its path or as a binary file object, on the GPU `device` or else the current one.

    `into` is the model or object that the file was made from. It is not changed, and supplies the Python that stays
    around the engines. The result is a ConvertedModel, or for a file from `accelerate` a stand-in for `into`.

    If the TensorRT release or the GPU is not the one that it was saved with, the engines are built again from the
    graph inside and checked; a warning and the report say so. A plan is native code: load only files that you trust.
    """
    with _made_current(device):
        contents = archive.read(path, with_source=into is not None)
        if into is not None:
            from onnxtrt.accelerating.loading import load_into  # it runs and watches the user's Python

            return load_into(contents, into)
        runner, report, target = restore(contents)
    return ConvertedModel([runner], None, report, target, contents.tolerance, Original(contents.source))


def _made_current(device: torch.device | str | int | None) -> contextlib.AbstractContextManager[object]:
    if device is None:
        return contextlib.nullcontext()
    try:
        wanted = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device is {device!r}. Give a GPU, such as 'cuda:1'.") from None
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted.type == "cpu" and not count:
        return contextlib.nullcontext()
    if wanted.type != "cuda":
        raise InputError(f"device is '{wanted}', but engines run on a CUDA GPU. Inputs on the CPU are taken anyway.")
    if (wanted.index or 0) >= count:
        raise InputError(f"device is '{wanted}', but this process sees {count} GPUs. Check CUDA_VISIBLE_DEVICES.")
    return torch.cuda.device(wanted)


def restore(contents: archive.SavedModel) -> tuple[PartRunner, Report, Target]:
    """For a file that needs no source."""
    contents, target = with_current_engines(contents, _rebuild)
    return open_runner(contents.part, target), contents.report, target


def _rebuild(contents: archive.SavedModel) -> tuple[archive.SavedModel, Target]:
    from onnxtrt.pipeline.rebuilding import rebuild  # the whole compiler, which a plain load does without

    return rebuild(contents)
