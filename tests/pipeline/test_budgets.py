"""Every search ends, shows its progress, and does nothing twice."""

import numpy as np
import pytest

import onnxtrt
from onnxtrt import surgery
from onnxtrt.build import Builder
from onnxtrt.core.deadline import Deadline
from onnxtrt.core.options import Options
from onnxtrt.export import Source
from onnxtrt.pipeline import convert_with, remedies
from onnxtrt.pipeline.job import Job
from onnxtrt.reference.runner import Reference
from onnxtrt.reference.shapes import ShapeProbe
from onnxtrt.validating import comparison
from onnxtrt.validating.excuses import near_ties, probe
from tests.exporting.support import noise
from tests.graphs import normal, proto
from tests.partition.test_partitioning import assert_right
from tests.pipeline.test_faults import layers, outside, plant  # noqa: F401
from tests.pipeline.test_mistranslations import Deep, wrong_tanh  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*ONNX Runtime")
RESHAPED = {"t0": normal(6), "s": np.array([2, 3])}


@pytest.fixture(autouse=True)
def no_user_passes(monkeypatch):
    monkeypatch.setattr(surgery, "_user_passes", [])


@pytest.fixture
def no_time(monkeypatch):
    monkeypatch.setattr(Job, "deadline", lambda self, least_seconds: Deadline(0))


@pytest.fixture
def calls_of(monkeypatch):
    """`calls_of(owner, name)` is a list that gets the arguments of each call, which is still made."""

    def watch(owner, name):
        calls, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or real(*args, **kwargs))
        return calls

    return watch


def convert(model, sample=None, **options):
    """The converted model or the error, and the steps that were shown."""
    steps = []
    try:
        return convert_with(model, sample, None, Options(progress=steps.append, **options)), steps
    except onnxtrt.OnnxTrtError as error:
        return error, steps


def reshaped_by_data(before, after=1):
    """The parser takes the Reshape, and the builder refuses it without naming it."""
    first = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(before))
    last = " ".join(f"r{i + 1} = Cos(r{i})" for i in range(after))
    head = f"(float[6] t0, int64[2] s) => (float[a,b] r{after})"
    return proto(f"{head} {{ {first}  [reshape] r0 = Reshape(t{before}, s)  {last} }}")


def test_without_time_or_fallback_a_refusal_is_a_clear_error(no_time):
    error, _ = convert(reshaped_by_data(4), RESHAPED, fallback=False)
    assert isinstance(error, onnxtrt.ConversionError) and "among 6 nodes of which TensorRT refuses some" in str(error)


def test_an_engine_that_was_accepted_is_not_built_again_after_another_is_refused(calls_of):
    builds = calls_of(Builder, "_build")
    text = """(float[6] t0, int64[2] s) => (y) {
        a = Tanh(t0)  text = Cast<to=8>(a)  b = Cast<to=1>(text)  c = Sin(b)  d = Reshape(c, s)  y = Exp(d) }"""
    converted, _ = convert(proto(text), RESHAPED)
    assert "Reshape" in outside(converted)
    assert sum(any(node.op_type == "Tanh" for node in network.nodes) for _, network, *_ in builds) == 1


def test_a_refused_node_whose_rewrite_fails_the_check_runs_outside_as_it_is():
    onnxtrt.register_pass("Unique", kind="when rejected")(lambda node, op: op.Neg(node.inputs[0]))
    model = proto("(float[9] x) => (y) { a = Abs(x)  u = Unique(a)  y = Sin(u) }")
    converted, _ = convert(model, {"x": normal(9)})
    assert outside(converted) == ["Unique"] and any("are not rewritten" in note for note in converted.report.notes)
    assert_right(converted, model, {"x": normal(9, seed=1)})


def test_the_plain_recipe_is_tried_once_although_two_remedies_want_it(plant, calls_of):  # noqa: F811
    onnxtrt.register_pass("Mul", kind="for speed")(lambda node, op: op.Div(node.inputs[0], np.float32(1 / 0.3)))
    plant("Sin", "Cos")
    tried = calls_of(remedies, "try_recipe")
    error, steps = convert(layers(2), fallback=False)
    assert isinstance(error, onnxtrt.AccuracyError) and len(tried) == 1
    assert any("locating the fault" in step for step in steps)


@pytest.mark.parametrize(("wrong", "words"), [("Cos", "faulty nodes stopped"), (None, "cannot run stopped")])
def test_a_search_for_faulty_nodes_without_time_ends_with_an_error(plant, no_time, wrong, words):  # noqa: F811
    plant("Sin", wrong)
    error, _ = convert(layers(2))
    assert isinstance(error, onnxtrt.AccuracyError) and any(words in note for note in error.report.notes)


def test_a_failed_export_is_searched_once(calls_of):
    searches = calls_of(Source, "mistranslations")
    error, steps = convert(Deep().eval(), noise(3, 8), fallback=False)
    assert "aten::tanh" in str(error) and len(searches) == 1
    assert any("comparing each operator with PyTorch" in step for step in steps)


def test_a_search_for_a_mistranslation_without_time_says_so(no_time):
    error, _ = convert(Deep().eval(), noise(3, 8))
    assert isinstance(error, onnxtrt.AccuracyError) and "operator at fault stopped after" in str(error)


def test_a_slow_check_that_has_failed_gathers_little_evidence_and_still_fails(monkeypatch):
    for module, name in ((probe, "_SECONDS_PER_RUN"), (near_ties, "_SECONDS"), (comparison, "_SECONDS_TO_FAIL")):
        monkeypatch.setattr(module, name, 0)
    onnxtrt.register_pass("Sin")(lambda node, op: op.Cos(node.inputs[0]))
    error, steps = convert(proto("(float[8] x) => (y) { a = Sin(x)  b = Exp(a)  y = Floor(b) }"), normal(8))
    assert "surgery check failed" in str(error) and "other inputs may be further off" in str(error)
    assert error.report.stages[0].trials == ["sample"]
    assert {step.split(", run ")[1].split()[0] for step in steps if "how far rounding" in step} == {"1"}
    assert 0 < sum("near-ties" in step for step in steps) <= 4


def test_a_slow_check_that_passes_tries_every_input(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS_TO_FAIL", 0)
    assert convert(layers(1))[0].report.stages[0].trials == ["made-up sample", "second input"]


def test_an_onnx_file_runs_once_on_each_trial(calls_of):
    runs = calls_of(Reference, "run")
    onnxtrt.register_pass("Sin")(lambda node, op: op.Cos(op.Sub(node.inputs[0], np.float32(np.pi / 2))))
    converted, _ = convert(layers(1))
    of_original = [each for each, _ in runs if any(node.op_type == "Sin" for node in each._network.nodes)]
    assert len(of_original) == len(converted.report.stages[0].trials)


def test_the_shapes_between_segments_are_measured_once_for_all_forms_of_a_graph(calls_of):
    runs = calls_of(ShapeProbe, "run")
    onnxtrt.register_pass("Sin", kind="for speed")(
        lambda node, op: op.Neg(op.Cos(op.Add(node.inputs[0], np.float32(np.pi / 2))))
    )
    model = proto("(float[9] x) => (y) { a = Sin(x)  u = Unique(a)  y = Exp(u) }")
    converted, _ = convert(model, {"x": normal(9)})
    assert len(runs) <= len(converted.report.stages[0].trials) + 1  # the last counts the arithmetic
