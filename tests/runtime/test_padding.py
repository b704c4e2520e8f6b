"""Calls that are padded up to a fixed profile, on the GPU if there is one."""

import dataclasses
import json

import pytest
import torch

import onnxtrt
from onnxtrt.build import Builder
from onnxtrt.core.padding import Padding
from onnxtrt.core.segments import TENSORRT, Profile, Segment
from onnxtrt.pipeline import profiles
from onnxtrt.runtime import archive
from onnxtrt.runtime.devices import find_target
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.padded import Padder
from tests.graphs import from_proto, normal, proto
from tests.runtime.test_on_gpu import needs_graphs

# `total` is not exact under padding, so that it shows what each call was padded to, and with what.
GRAPH = """(float[b,t] x, float[3] scale) => (float[b,t] y, float[b] top, float total) {
    s = ReduceSum<keepdims=0>(scale)  y = Mul(x, s)  top = ReduceMax<keepdims=0>(x, last)
    total = ReduceSum<keepdims=0>(x)
}"""
SIZES = [{"b": 2, "t": 4}, {"b": 4, "t": 8}]
PADDING = Padding({"x": ("b", "t"), "y": ("b", "t"), "top": ("b",)}, {"x": -100.0}, SIZES)
OUTPUTS = {"y": torch.float64, "top": torch.float32, "total": torch.float32}


@pytest.fixture(scope="module")
def executor():
    network = from_proto(proto(GRAPH, last=torch.tensor([1]).numpy()))
    ranges = [((1, 1), (2, 4), (8, 16)), *(((size["b"], size["t"]),) * 3 for size in SIZES)]
    every = [Profile({"x": each, "scale": ((3,),) * 3}) for each in ranges]
    with Builder(target := find_target()) as builder:
        segment = Segment(TENSORRT, network, every, builder.build(network, *every))
    executor = Executor([segment], {}, OUTPUTS, target, padding=PADDING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnxtrt.runtime.executor._LANE_SECONDS", 60)  # on a busy machine there is no time for lanes
        executor.warm_up([{"x": normal(2, 4), "scale": normal(3)}, {"x": normal(8, 16), "scale": normal(3)}])
    return executor


def check(executor, shape, padded_size):
    x, scale = torch.randn(shape, device=executor.device), torch.randn(3, device=executor.device)
    given = {"x": x.clone(), "scale": scale}
    results = executor(given)
    torch.testing.assert_close(results["y"], (x * scale.sum()).double(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(results["top"], x.amax(1))
    torch.testing.assert_close(results["total"], x.sum() - 100 * (padded_size - x.numel()), rtol=1e-5, atol=1e-4)
    assert results["y"].is_contiguous() and torch.equal(given["x"], x)


def test_a_call_is_padded_to_the_first_size_that_holds_it_whatever_came_before(executor):
    torch.manual_seed(0)
    calls = {(4, 8): 32, (1, 4): 8, (2, 3): 8, (3, 2): 32, (1, 1): 8, (2, 4): 8, (2, 5): 32, (5, 2): 10, (1, 9): 9}
    for _ in range(4):
        for shape, padded_size in calls.items():
            check(executor, shape, padded_size)


@pytest.mark.gpu
@needs_graphs
def test_every_size_has_a_graph_in_every_lane_after_the_warm_up(executor):
    assert len(executor.lanes) > 1
    for lane in executor.lanes:
        assert {(2, 4), (4, 8)} <= {recording.inputs["x"].shape for recording in lane.launchers[0].recordings.values()}
    for _ in executor.lanes:
        with torch.cuda.stream(torch.cuda.Stream()):
            check(executor, (3, 5), 32)
            check(executor, (7, 5), 35)


def test_padding_must_lead_to_a_fixed_profile_and_be_exact_for_the_data():
    fixed = [Profile({"x": (shape,) * 3}) for shape in [(2, 5), (4, 5), (4, 7)]]
    segment = Segment(TENSORRT, None, [Profile({"x": ((1, 1), (2, 5), (8, 9))}), *fixed])
    padder = Padder(Padding({"x": ("b", None)}, {}, [{"b": 2}, {"b": 4}], {"x": (0, 1, 1)}), ["x"], [segment])

    def padded_to(x):
        call = padder((x.shape,), {"x": x})
        return call and call.shapes["x"]

    assert [padded_to(torch.ones(1, width)) for width in (5, 6, 7)] == [(2, 5), None, (4, 7)]
    assert padded_to(torch.eye(1, 5)) is None
    assert padded_to(torch.eye(2, 5)) == (2, 5)


def test_inputs_that_are_empty_or_disagree_are_not_padded():
    padding = Padding({"a": ("n", None), "b": ("n",)}, {}, [{"n": 4}])
    assert padding.sizes_of({"a": (3, 0), "b": (3,), "c": (9,)}) == {"n": 3}
    assert padding.sizes_of({"a": (3, 2), "b": (1,)}) is None
    assert padding.sizes_of({"a": (0, 2), "b": (0,)}) is None


def test_padding_survives_json():
    padding = dataclasses.replace(PADDING, fill={"x": -torch.inf}, first={"x": (1, -1.0, torch.inf)})
    assert Padding.from_dict(json.loads(json.dumps(dataclasses.asdict(padding)))) == padding


def test_a_model_that_is_rebuilt_on_load_is_padded_as_before(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "can_check_profiles", lambda job: True)
    model, path = torch.nn.Linear(8, 4).eval(), tmp_path / "net.onnxtrt"
    onnxtrt.convert(model, torch.randn(4, 8), shapes={"input": ((1, 8), (4, 8), (16, 8))}, precision="fp16").save(path)
    saved = archive.read(path)
    archive.write(path, dataclasses.replace(saved, platform={**saved.platform, "gpu": "An older card"}))
    with pytest.warns(RuntimeWarning, match="built again"):
        loaded = onnxtrt.load(path)
    part, x = loaded._runners[0].part, torch.randn(3, 8)
    assert part.padding and part.padding == saved.part.padding
    assert part.segments[0].profiles == saved.part.segments[0].profiles
    torch.testing.assert_close(loaded(x), model(x), rtol=0, atol=1e-2)
