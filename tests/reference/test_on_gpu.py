"""PyTorch's kernels give what ONNX Runtime gives. Without a GPU, the CPU stands in as their device."""

import numpy as np
import pytest

from onnxtrt import surgery
from onnxtrt.errors import ConversionError
from onnxtrt.precision import RangeMeter
from onnxtrt.reference import open_reference
from onnxtrt.reference.fast import open_fast_reference, references_on
from onnxtrt.reference.runner import Reference
from onnxtrt.validating.excuses.probe import Probe
from onnxtrt.validating.limits import Rounding
from tests.graphs import network, normal

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])

MIXED = "(float[n,256] x) => (float[n,256] y) { a = MatMul(x, w) b = Hardmax(a) c = Add(a, b) y = Tanh(c) }"


def test_nodes_with_and_without_a_kernel_run_together_in_true_fp32(device):
    net, feed = network(MIXED, w=normal(256, 256) / 16), {"x": normal(64, 256, seed=1)}
    with references_on(device):
        reference = open_fast_reference(net)
        np.testing.assert_allclose(reference.run(feed)["y"], open_reference(net).run(feed)["y"], atol=1e-5)
    assert reference.method == f"PyTorch's kernels on {device}"


def test_half_precision_is_computed_in_fp32_and_only_a_cast_rounds(device):
    net = network(
        "(float16[1] x, float[1] z) => (float16[1] y, float[1] r)"
        "{ a = Mul(x, x) y = Div(a, x) h = Cast<to=10>(z) r = Cast<to=1>(h) }"
    )
    with references_on(device):
        results = open_fast_reference(net).run({"x": np.float16([300]), "z": np.float32([2049])})
    assert (results["y"].dtype, results["y"][0], results["r"][0]) == (np.float16, 300, 2048)


def test_a_bad_index_is_an_error_and_the_next_run_works(device):
    net = network("(int64[1] i) => (float[1,64] y) { y = Gather(w, i) }", w=normal(64, 64))
    with references_on(device):
        reference = open_fast_reference(net)
        with pytest.raises(ConversionError, match="Gather"):
            reference.run({"i": np.int64([64])})
        np.testing.assert_array_equal(reference.run({"i": np.int64([3])})["y"], normal(64, 64)[3:4])


def test_ranges_are_those_that_onnx_runtime_measures(device):
    net = surgery.operate(network(MIXED, w=normal(256, 256) / 16)).network  # this declares the types
    feeds = [{"x": normal(n, 256, seed=n)} for n in (1, 9)]
    expected = RangeMeter(net).peaks(feeds)
    with references_on(device):
        peaks = RangeMeter(net).peaks(feeds)
    assert peaks.seen == pytest.approx(expected.seen, rel=1e-4) and peaks.grown == pytest.approx(
        expected.grown, rel=1e-4
    )


def test_simulated_rounding_stays_on_the_device_and_repeats(device, monkeypatch):
    net = network("(float[64,16] x) => (float[64,8] y) { m = MatMul(x, w) y = Tanh(m) }", w=normal(16, 8) / 4)
    feed, rounding = {"x": normal(64, 16)}, Rounding(1e-3, 1e-3)
    plain = Reference(net).run(feed)
    on_cpu = Probe(net).movement(feed, rounding, plain)["y"]
    monkeypatch.delattr(Reference, "run")
    with references_on(device):
        probes = [Probe(net, open_graph=open_fast_reference) for _ in range(2)]
        first, second = (probe.movement(feed, rounding, plain)["y"] for probe in probes)
    np.testing.assert_array_equal(first, second)
    assert first.mean() == pytest.approx(on_cpu.mean(), rel=0.2)
