"""From a saved model's parts to what runs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxtrt.core.cache import Cache
from onnxtrt.kernels.registry import OWN_DOMAIN, kernel_for
from onnxtrt.runtime.archive import SavedModel
from onnxtrt.runtime.devices import check_cuda_version, find_target
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart, PartRunner
from onnxtrt.tensorrt_api import Target

Rebuild = Callable[[SavedModel], tuple[SavedModel, Target]]


def with_current_engines(contents: SavedModel, rebuild: Rebuild) -> tuple[SavedModel, Target]:
    target = dataclasses.replace(find_target(), settings=contents.settings)
    check_cuda_version(target)
    is_current = contents.platform == target.platform and all(map(_has_its_kernels, contents.parts))
    return (contents, target) if is_current else rebuild(contents)


def _has_its_kernels(part: BuiltPart) -> bool:
    """A layer may have been handed to Triton, which this machine may lack."""
    nodes = (node for segment in part.segments for node in segment.network.nodes if node.domain == OWN_DOMAIN)
    return all(kernel_for(node, part.network.opset) for node in nodes)


def open_runner(part: BuiltPart, target: Target) -> PartRunner:
    executor = Executor(part.segments, part.calls, part.outputs, target, Cache.from_environment(), part.padding)
    return PartRunner(part, executor, executor.device)
