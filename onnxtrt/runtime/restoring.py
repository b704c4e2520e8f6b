"""From a saved model's parts to what runs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxtrt.core.cache import Cache
from onnxtrt.runtime.archive import SavedModel
from onnxtrt.runtime.devices import check_cuda_version, find_target
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart, PartRunner
from onnxtrt.tensorrt_api import Target

Rebuild = Callable[[SavedModel], tuple[SavedModel, Target]]


def with_current_engines(contents: SavedModel, rebuild: Rebuild) -> tuple[SavedModel, Target]:
    target = dataclasses.replace(find_target(), settings=contents.settings)
    check_cuda_version(target)
    return (contents, target) if contents.platform == target.platform else rebuild(contents)


def open_runner(part: BuiltPart, target: Target) -> PartRunner:
    executor = Executor(part.segments, part.calls, part.outputs, target, Cache.from_environment(), part.padding)
    return PartRunner(part, executor, executor.device)
