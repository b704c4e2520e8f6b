"""When a segment leaves the GPU. Our own GpuRunner is replaced by one that runs on the CPU and fails on demand."""

import warnings

import pytest
import torch

from onnxtrt import ConversionError
from onnxtrt.runtime import fallback
from onnxtrt.runtime.runner import Buffers
from tests.graphs import network, normal

CPU = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    class Gpu(fallback.CpuRunner):
        cannot_open, calls = "", 0

        def __init__(self, graph, device):
            if self.cannot_open:
                raise RuntimeError(self.cannot_open)
            super().__init__(graph)

        def run(self, buffers, stream):
            if len(buffers.values["i"]) > 2:
                raise RuntimeError("too large for the GPU")
            super().run(buffers, stream)
            Gpu.calls += 1

    monkeypatch.setattr(fallback, "GpuRunner", Gpu)
    monkeypatch.setattr(fallback, "has_cuda_provider", lambda: True)
    return Gpu


@pytest.fixture
def call(gpu):
    graph = network("(int64[n] i) => (float[n] y) { y = Gather(table, i) }", table=normal(4))
    runner = fallback.OnnxRuntimeRunner(graph)

    def call(*indices):
        with warnings.catch_warnings(record=True, action="always") as caught:
            runner.bind(buffers := Buffers({"i": torch.tensor(indices)}, CPU))(0)
        assert buffers.values["y"].tolist() == normal(4)[list(indices)].tolist()
        return " ".join(str(warning.message) for warning in caught)

    return call


def test_a_call_that_fails_on_the_gpu_warns_and_the_next_goes_back(gpu, call):
    assert "ran on the CPU, because it failed on the GPU: too large" in call(0, 1, 2)
    assert (call(1), gpu.calls) == ("", 1)


def test_a_bad_input_is_an_error_that_costs_later_calls_nothing(gpu, call):
    with pytest.raises(ConversionError):
        call(99)
    assert (call(1), gpu.calls) == ("", 1)


@pytest.mark.parametrize(("cause", "comes_back"), [("no cuDNN", False), ("CUDA failure 2: out of memory", True)])
def test_a_segment_that_cannot_be_opened_stays_on_the_cpu_unless_memory_was_short(gpu, call, cause, comes_back):
    gpu.cannot_open = cause
    assert cause in call(1)
    gpu.cannot_open = ""
    assert (cause not in call(1)) == comes_back == bool(gpu.calls)
