"""A failure of the machine is an error: no node is blamed for it, and the cache does not remember it."""

import os
import resource
from pathlib import Path

import pytest

from onnxtrt import ConversionError
from onnxtrt.build import Builder
from onnxtrt.building.worker import shared_worker
from onnxtrt.core.cache import Cache
from onnxtrt.core.failures import machine_failure
from onnxtrt.core.segments import Plan
from onnxtrt.tensorrt_api import RTX, Library, Target
from tests.graphs import network, normal

NO_KERNEL = "10: Could not find any implementation for node {ForeignNode[conv1]}."
SKIPPED = "Tactic Device request: 6700MB Available: 5938MB. Device memory is insufficient to use tactic."


@pytest.mark.parametrize(
    ("limit", "spare_megabytes", "words"),
    [
        (resource.RLIMIT_AS, 2, "out of memory"),
        (resource.RLIMIT_AS, 30, "out of memory"),
        (resource.RLIMIT_FSIZE, 1, "cannot write"),
    ],
    ids=["reading the weights", "building", "writing the plan"],
)
def test_a_starved_builder_is_an_error_and_the_next_try_builds(tmp_path, limit, spare_megabytes, words):
    graph = network("(float[8,2048] x) => (float[8,2048] y) { y = MatMul(x, w) }", w=normal(2048, 2048))
    worker = shared_worker(Target().flavour, None)
    worker.stop()  # memory that earlier builds freed would be room to spare
    with Builder(cache=Cache(tmp_path, 2**30)) as builder:
        builder.build(network("(float[3] x) => (float[3] y) { y = Relu(x) }"))
        pages = int(Path(f"/proc/{worker.pid}/statm").read_text().split()[0]) if limit == resource.RLIMIT_AS else 0
        resource.prlimit(worker.pid, limit, (pages * os.sysconf("SC_PAGE_SIZE") + spare_megabytes * 2**20,) * 2)
        with pytest.raises(ConversionError, match=words):
            builder.build(graph)
        assert isinstance(builder.build(graph), Plan)


@pytest.mark.parametrize(
    ("errors", "warnings", "has_gpu", "words"),
    [
        (NO_KERNEL, ["unrelated", SKIPPED], True, "out of memory"),
        (NO_KERNEL[:-1] + " due to insufficient workspace.", [], True, "--workspace"),
        ("terminate called after throwing an instance of 'std::bad_alloc'", [], False, "out of memory"),
        ("Cuda Runtime (out of memory)", [], True, "out of memory"),
        ("write failed: No space left on device", [], False, "TMPDIR"),
        ("Cuda Runtime (unspecified launch failure)", [], True, "the GPU failed"),
        (NO_KERNEL, ["unrelated"], True, None),
        ("TopK takes no K above 3840", [SKIPPED], True, None),
        ("Cuda Runtime (no CUDA-capable device is detected) " + NO_KERNEL, [], False, None),
    ],
)
def test_the_machine_s_failures_are_told_from_refusals(errors, warnings, has_gpu, words):
    failure = machine_failure(errors, warnings, has_gpu)
    assert words in failure if words else failure is None


def test_the_builder_s_logger_keeps_warnings_apart_from_errors():
    api = Library(RTX)
    api.logger.log(api.trt.ILogger.WARNING, SKIPPED)
    api.logger.log(api.trt.ILogger.ERROR, NO_KERNEL)
    assert (list(api.warnings), api.take_errors()) == ([SKIPPED], NO_KERNEL)
