"""The engines are really built, but a stand-in on the CPU runs their graphs, with a fault planted in it."""

import numpy as np
import pytest

import onnxtrt
from onnxtrt import surgery
from onnxtrt.pipeline.job import Job
from onnxtrt.runtime import executor
from onnxtrt.runtime.context import Engine
from onnxtrt.runtime.fallback import CpuRunner
from onnxtrt.tensorrt_api import Target, library
from tests.graphs import normal, proto
from tests.partition.test_partitioning import assert_right

pytestmark = pytest.mark.filterwarnings("ignore:.*ONNX Runtime")


class Unrunnable(CpuRunner):
    """Fails as an engine does: TensorRT logs the cause and returns False."""

    def __init__(self, network, message):
        super().__init__(network)
        self.message, self.api = message, library(Target().flavour)

    def run(self, buffers, stream):
        self.api.logger.log(self.api.trt.ILogger.ERROR, self.message)
        Engine.require(self, False, "run the engine")


@pytest.fixture
def plant(monkeypatch):
    """`plant(operator, wrong, at_least)`: in an engine with that many such nodes, they compute `wrong`, or fail."""

    def plant(operator, wrong, at_least=1, cause="error"):
        honest = executor.open_runner

        def runner(segment, *others):
            network = segment.network.copy()
            nodes = [node for node in network.nodes if node.op_type == operator]
            if segment.plan is None or len(nodes) < at_least:
                return honest(segment, *others)
            if wrong is None:
                name = nodes[0].name
                return Unrunnable(network, f"{cause} in {name} = sin({network.nodes[0].name}), name={name}_U9")
            for node in nodes:
                node.op_type = wrong
                node.ClearField("attribute")
            return CpuRunner(network)

        monkeypatch.setattr(executor, "open_runner", runner)
        monkeypatch.setattr(Job, "has_gpu", True)
        monkeypatch.setattr("onnxtrt.pipeline.job.find_target", lambda home: Target())

    return plant


def layers(count):
    body = " ".join(
        f"a{i} = MatMul(t{i}, w)  b{i} = Sin(a{i})  c{i} = Mul(b{i}, k)  t{i + 1} = Add(t{i}, c{i})"
        for i in range(count)
    )
    return proto(f"(float[4,8] t0) => (float[4,8] t{count}) {{ {body} }}", w=normal(8, 8) / 8, k=np.float32(0.3))


def outside(converted):
    return [node.op for segment in converted.report.segments for node in segment.nodes]


def test_one_wrong_node_falls_back_alone(plant):
    plant("Sin", "Cos")
    converted = onnxtrt.convert(model := layers(1))
    assert outside(converted) == ["Sin"] and "now outside TensorRT" in converted.report.divergences[0].remedy
    assert_right(converted, model, {"t0": normal(4, 8)})


def test_a_wrong_node_that_every_layer_repeats_is_found_twice_and_no_more(plant):
    plant("Sin", "Cos")
    converted = onnxtrt.convert(model := layers(9))
    assert outside(converted) == ["Sin"] * 9 and len(converted.report.divergences) == 2
    assert_right(converted, model, {"t0": normal(4, 8)})


def test_a_fault_that_needs_many_layers_costs_a_few_cuts_and_no_product(plant):
    plant("Sin", "Cos", at_least=6)
    converted = onnxtrt.convert(model := layers(16))
    assert 2 <= len(outside(converted)) <= 7 and "MatMul" not in outside(converted)
    assert all("is cut at" in divergence.remedy for divergence in converted.report.divergences)
    assert_right(converted, model, {"t0": normal(4, 8)})


def test_without_fallback_a_wrong_node_is_an_accuracy_error_that_names_it(plant):
    plant("Sin", "Cos")
    with pytest.raises(onnxtrt.AccuracyError, match="Sin"):
        onnxtrt.convert(layers(2), fallback=False)


def test_a_node_that_an_engine_cannot_run_is_treated_as_refused(plant):
    plant("Sin", None)
    converted = onnxtrt.convert(model := layers(2))
    assert outside(converted) == ["Sin", "Sin"] and "fails to run" in converted.report.segments[1].reason
    assert_right(converted, model, {"t0": normal(4, 8)})


@pytest.mark.parametrize("cause", ["Cuda Runtime (unspecified launch failure)", "CUDA error 700"])
def test_a_cuda_error_is_put_down_to_the_machine_even_if_it_names_a_node(plant, cause):
    plant("Sin", None, cause=cause)
    with pytest.raises(onnxtrt.ConversionError, match=r"the GPU failed.*Check the driver"):
        onnxtrt.convert(layers(2))


def test_a_model_that_was_mended_does_not_show_the_errors_of_the_discarded_engine(plant):
    plant("Sin", "Cos")
    report = onnxtrt.convert(layers(1)).report
    assert report.passed and report.error_profile == []
    assert "Mended in earlier attempts" in str(report) and "First divergence" not in str(report)


def test_a_wrong_graph_is_refused_and_gives_no_engine(monkeypatch):
    monkeypatch.setattr(surgery, "_user_passes", [])
    onnxtrt.register_pass("Sin")(lambda node, op: op.Cos(node.inputs[0]))
    with pytest.raises(onnxtrt.AccuracyError, match="surgery check failed") as caught:
        onnxtrt.convert(layers(1))
    assert not caught.value.report.segments


def test_a_wrong_engine_is_first_built_again_without_the_rewrites_for_speed(plant, monkeypatch):
    monkeypatch.setattr(surgery, "_user_passes", [])
    onnxtrt.register_pass("Sin", kind="for speed")(
        lambda node, op: op.Cos(op.Sub(node.inputs[0], np.float32(np.pi / 2)))
    )
    plant("Cos", "Tanh")
    report = onnxtrt.convert(layers(4)).report
    assert report.environment["builds"] == "2" and [segment.backend for segment in report.segments] == ["tensorrt"]
    assert any("rewrites for speed are left out" in note for note in report.notes)
