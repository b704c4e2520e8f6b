"""Every search ends, shows its progress, and does nothing twice."""

import numpy as np
import pytest

import onnxtrt
from onnxtrt import surgery
from onnxtrt.build import Builder
from onnxtrt.core.deadline import Deadline
from onnxtrt.core.options import Options
from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.export import Source
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.pipeline import candidates, convert_with, recipe, refusals, remedies
from onnxtrt.pipeline.job import Job
from onnxtrt.reference.runner import Reference
from onnxtrt.reference.shapes import ShapeProbe
from onnxtrt.tensorrt_api import Target
from onnxtrt.validating import comparison
from onnxtrt.validating.excuses import near_ties, probe
from tests.exporting.support import noise
from tests.graphs import network, normal, proto
from tests.partition.test_partitioning import assert_right
from tests.pipeline.test_faults import layers, outside, plant  # noqa: F401
from tests.pipeline.test_mistranslations import Deep, wrong_tanh  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*ONNX Runtime")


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


def deconvolutions(before, count=1, after=1):
    """The parser takes a ConvTranspose with both strides and dilations. The builder refuses it, and names no node."""
    steps = ["Sin(?)"] * before + ["ConvTranspose<dilations=[2,2], strides=[2,2]>(?, w)"] * count + ["Cos(?)"] * after
    body = " ".join(f"t{i + 1} = {step.replace('?', f't{i}')}" for i, step in enumerate(steps))
    return proto(f"(float[1,1,4,4] t0) => (t{len(steps)}) {{ {body} }}", w=normal(1, 1, 2, 2))


@pytest.fixture
def no_rewrites(monkeypatch):
    monkeypatch.setattr(recipe, "_REWRITE_ROUNDS", 0)


def test_a_refused_node_is_found_in_quick_builds_of_ever_fewer_nodes(no_rewrites, calls_of):
    quick = calls_of(Builder, "supports")
    converted, steps = convert(deconvolutions(290, after=10))
    assert outside(converted) == ["ConvTranspose"]
    assert 0 < sum(len(network.nodes) for _, network, *_ in quick) < 1000  # bisecting prefixes takes over 2000
    assert any("looking for what TensorRT refuses" in step for step in steps)


def test_a_search_for_refused_nodes_that_runs_out_of_builds_ends_with_a_checked_model(no_rewrites, monkeypatch):
    monkeypatch.setattr(refusals, "_BUILDS", 3)
    converted, _ = convert(model := deconvolutions(40))
    assert "ConvTranspose" in outside(converted) and 1 < len(outside(converted)) < 40
    assert any("ran out of builds or time" in note for note in converted.report.notes)
    assert_right(converted, model, {"t0": normal(1, 1, 4, 4)})


def test_without_time_or_fallback_a_refusal_is_a_clear_error(no_rewrites, no_time):
    error, _ = convert(deconvolutions(4), fallback=False)
    assert isinstance(error, onnxtrt.ConversionError) and "among 6 nodes of which TensorRT refuses some" in str(error)


def test_an_operator_that_is_refused_again_and_again_is_searched_for_twice(calls_of):
    """TensorRT-RTX 1.7 refuses each Resize of a dynamic size that follows an LSTM, but none of them alone."""
    resizes = " ".join(f"r{i} = Resize(t{i}, , scales)  t{i + 1} = Sin(r{i})" for i in range(5))
    text = f"""(float[n,1,3] x) => (t5) {{
        h = LSTM<hidden_size=3>(x, w, w)  q = Squeeze(h, axes)  t0 = Transpose<perm=[1,2,0]>(q)  {resizes} }}"""
    model = proto(text, w=normal(1, 12, 3), axes=[1], scales=np.float32([1, 1, 2]))
    searches = calls_of(refusals.RefusalSearch, "culprits")
    converted, _ = convert(model, normal(4, 1, 3), shapes={"x": ((2, 1, 3), (4, 1, 3), (9, 1, 3))})
    assert len(searches) <= 2 and not outside(converted)
    assert_right(converted, model, {"x": normal(7, 1, 3)})


def test_the_nodes_that_size_a_tensor_by_the_data_are_told_from_those_that_follow_its_size():
    text = """(float[4] x) => (float[m] y) <float[n] r, float[m] q> {
        b = ReduceMax<keepdims=0>(x)  [source] r = Range(one, b, one)
        s = Size(r)  f = Cast<to=1>(s)  [follower] q = Range(one, f, one)  y = Sin(q) }"""
    signature = Signature((TensorSpec.fixed("x", "float32", (4,)),))
    assert TensorInfo(network(text, one=np.float32(1)), signature, [{"x": normal(4)}], {}).sizing_by_data == {"source"}


def test_an_engine_that_was_accepted_is_not_built_again_after_another_is_refused(calls_of):
    builds = calls_of(Builder, "_build")
    text = """(float[1,1,4,4] x) => (y) { a = Tanh(x)  text = Cast<to=8>(a)  b = Cast<to=1>(text)  c = Sin(b)
        y = ConvTranspose<dilations=[2,2], strides=[2,2]>(c, w) }"""
    convert(proto(text, w=normal(1, 1, 2, 2)))
    assert len(builds) > 3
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


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_search_for_precisions_builds_nothing_twice_and_without_a_gpu_only_its_result(
    on_gpu, monkeypatch, calls_of
):
    monkeypatch.setattr("onnxtrt.pipeline.job.find_target", lambda home: Target())
    if on_gpu:  # the engines are built, and their graphs run with simulated rounding
        monkeypatch.setattr(Job, "has_gpu", True)
        monkeypatch.setattr(candidates, "on_gpu", lambda task, _, *rest: candidates.on_cpu(task, *rest, rounded=True))
    builds = calls_of(Builder, "_build")
    text = """(float[4,16] x) => (y) {
        a = MatMul(x, w)  b = Sin(a)  c = Add(b, offset)  d = Sub(c, offset)  e = Tanh(d)  y = MatMul(e, w) }"""
    model = proto(text, w=normal(16, 16) / 4, offset=np.float32(900))
    converted, steps = convert(model, normal(4, 16), precision="fp16")
    assert any("search" in note.reason for note in converted.report.precision[0].kept)
    tried = sum("nodes in fp32" in step for step in steps)
    assert 1 < tried <= 10 and len(builds) == 1 + (tried if on_gpu else 1)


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
