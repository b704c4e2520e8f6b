"""Opening a saved model, with new engines if the saved ones are for another TensorRT or GPU."""

from __future__ import annotations

import dataclasses

from onnxtrt.core.cache import Cache
from onnxtrt.core.files import PathLike
from onnxtrt.report import Report
from onnxtrt.runtime import archive
from onnxtrt.runtime.devices import check_cuda_version, find_target
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.model import ConvertedModel
from onnxtrt.runtime.part import PartRunner
from onnxtrt.tensorrt_api import Target


def load(path: PathLike) -> ConvertedModel:
    """Open a `.onnxtrt` file, on the current GPU.

    If the TensorRT release or the GPU is not the one that it was saved with, the engines are built again from the
    graph inside and checked; a warning and the report say so. A plan is native code: load only files that you trust.
    """
    contents = archive.read(path)
    runner, report, target = restore(contents)
    return ConvertedModel([runner], None, report, target, contents.tolerance)


def restore(contents: archive.SavedModel) -> tuple[PartRunner, Report, Target]:
    part, target = contents.part, dataclasses.replace(find_target(), settings=contents.settings)
    check_cuda_version(target)
    if contents.platform != target.platform:
        from onnxtrt.pipeline.rebuilding import rebuild  # the whole compiler, which a plain load does without

        return rebuild(contents)
    executor = Executor(part.segments, part.calls, part.outputs, target, Cache.from_environment(), part.padding)
    return PartRunner(part, executor, executor.device), contents.report, target
