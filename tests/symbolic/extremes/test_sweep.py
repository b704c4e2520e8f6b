"""Every call of the table against PyTorch: as exported, after surgery, and in real engines."""

from types import SimpleNamespace

import pytest
import torch

from onnxtrt.core.options import Options
from onnxtrt.core.program import Part, Trial
from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.core.tensors import declared_dtype
from onnxtrt.pipeline.engines import accepted_by_parser, build_engines
from onnxtrt.pipeline.job import open_job
from onnxtrt.pipeline.recipe import repaired, with_passes
from onnxtrt.pipeline.task import Task
from onnxtrt.pipeline.tuning import passes_for_speed
from onnxtrt.reference.runner import Reference
from onnxtrt.runtime.executor import Executor
from tests.symbolic.extremes.sweep import assert_agrees, export_group, feeds_of
from tests.symbolic.extremes.table import GROUPS


def signature_of(feeds):
    specs = []
    for name, first in feeds[0].items():
        sizes = list(zip(*(feed[name].shape for feed in feeds), strict=True))
        symbols = tuple(f"{name}_{axis}" if len(set(seen)) > 1 else None for axis, seen in enumerate(sizes))
        low, high = tuple(map(min, sizes)), tuple(map(max, sizes))
        specs.append(TensorSpec(name, first.dtype.name, low, first.shape, high, symbols))
    return Signature(tuple(specs))


def converted(name, on_gpu):
    """All of surgery, as the builder's refusals drive it. Validation would stop at the first fault."""
    exported, feeds = export_group(name), feeds_of(name)
    trials = [Trial(f"input {number}", feed) for number, feed in enumerate(feeds)]
    part = Part("", exported.network, signature_of(feeds), None, trials, calls=exported.calls)
    outputs = {value.name: declared_dtype(value) for value in exported.network.model.graph.output}
    with open_job(name, Options(), torch.device("cpu")) as job:
        task = Task(job, part, SimpleNamespace(feeds=[feeds[0], feeds[1 % len(feeds)], feeds[-1]]))
        build = build_engines(task, with_passes(task, accepted_by_parser(task, repaired(task)), passes_for_speed(job)))
        segments, outside = build.segments, build.recipe.outside
        # TensorRT-RTX has no NonZero, and release 1.4, which runs on Hopper, fails to build some nodes on integers.
        assert not outside or name == "filtered" or (on_gpu and name.startswith("integer")), outside
        return Executor(segments, part.calls, outputs, job.target if on_gpu else None).run_feed


@pytest.mark.parametrize("name", GROUPS)
def test_the_exported_graph_agrees_with_pytorch(name):
    exported = export_group(name)
    assert not exported.calls, {key: call.reason for key, call in exported.calls.items()}
    assert_agrees(name, Reference(exported.network, threads=1).run)


@pytest.mark.parametrize("name", GROUPS)
def test_the_graph_that_tensorrt_builds_agrees_with_pytorch(name):
    assert_agrees(name, converted(name, on_gpu=False))


@pytest.mark.gpu
@pytest.mark.parametrize("name", GROUPS)
def test_the_engines_agree_with_pytorch(name):
    assert_agrees(name, converted(name, on_gpu=True), on_gpu=True)
