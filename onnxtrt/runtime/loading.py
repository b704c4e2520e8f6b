"""Opening a saved model, with new engines if the saved ones are for another TensorRT or GPU."""

from __future__ import annotations

import contextlib
import dataclasses

import torch

from onnxtrt.core.cache import Cache
from onnxtrt.errors import InputError
from onnxtrt.report import Report
from onnxtrt.runtime import archive
from onnxtrt.runtime.devices import check_cuda_version, find_target
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.model import ConvertedModel
from onnxtrt.runtime.part import PartRunner
from onnxtrt.tensorrt_api import Target


def load(path: archive.File, device: torch.device | str | int | None = None) -> ConvertedModel:
    """Open a `.onnxtrt` file, by its path or as a binary file object, on the GPU `device` or else the current one.

    If the TensorRT release or the GPU is not the one that it was saved with, the engines are built again from the
    graph inside and checked; a warning and the report say so. A plan is native code: load only files that you trust.
    """
    with _made_current(device):
        contents = archive.read(path)
        runner, report, target = restore(contents)
    return ConvertedModel([runner], None, report, target, contents.tolerance)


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
    part, target = contents.part, dataclasses.replace(find_target(), settings=contents.settings)
    check_cuda_version(target)
    if contents.platform != target.platform:
        from onnxtrt.pipeline.rebuilding import rebuild  # the whole compiler, which a plain load does without

        return rebuild(contents)
    executor = Executor(part.segments, part.calls, part.outputs, target, Cache.from_environment(), part.padding)
    return PartRunner(part, executor, executor.device), contents.report, target
