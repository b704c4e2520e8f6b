"""Fixed profiles, from `convert` to the call. Without a GPU the engines are built, and ONNX Runtime runs the calls."""

import dataclasses

import numpy as np
import pytest
import torch

import onnxtrt
from onnxtrt.pipeline import profiles
from onnxtrt.pipeline.profiles.ladder import choose_sizes
from tests.graphs import normal, proto

ROWS = {"x": ((1, 8), (4, 8), (16, 8))}


@pytest.fixture(autouse=True)
def even_without_a_gpu(monkeypatch):
    monkeypatch.setattr(profiles, "can_check_profiles", lambda job: True)


def centred():
    return proto("(float[b,8] x) => (float[b,8] y) { m = ReduceMean(x, rows) y = Sub(x, m) }", rows=[0])


def built(model):
    return model._runners[0].part


def test_rows_are_padded_up_to_fixed_profiles_and_saved_with_them(tmp_path):
    weight = normal(8, 8)
    graph = proto("(float[b,8] x) => (float[b,8] y) { h = MatMul(x, w) y = Softmax(h) }", w=weight)
    fast = onnxtrt.convert(graph, {"x": normal(4, 8)}, shapes=ROWS)
    (info,) = fast.report.profiles
    assert info.padded == ["x.shape[0]"] and info.shapes == [{"x": [4, 8]}, {"x": [16, 8]}]
    fast.save(tmp_path / "rows.onnxtrt")
    for model in (fast, onnxtrt.load(tmp_path / "rows.onnxtrt")):
        assert [profile.is_fixed for profile in built(model).segments[0].profiles] == [False, True, True]
        assert built(model).padding.sizes == [{"x.shape[0]": 4}, {"x.shape[0]": 16}]
        for rows in (1, 5, 16):
            x = torch.from_numpy(normal(rows, 8))
            torch.testing.assert_close(model(x)["y"], (x @ torch.from_numpy(weight)).softmax(1), atol=5e-3, rtol=0)


def test_rows_that_mix_get_profiles_only_for_the_usual_and_the_given_shapes():
    graph = centred()
    fast = onnxtrt.convert(graph, {"x": normal(3, 8)}, shapes=ROWS, inputs=[{"x": normal(9, 8)}])
    (info,) = fast.report.profiles
    assert [shapes["x"][0] for shapes in info.shapes] == [4, 3, 9]
    assert built(fast).padding is None and "ReduceMean" in info.not_padded["x.shape[0]"]


def test_images_of_varying_size_are_padded_along_the_batch_alone():
    graph = proto("(float[b,2,h,w] x) => (float[b,2,h,w] y) { y = Conv<pads=[1,1,1,1]>(x, k) }", k=normal(2, 2, 3, 3))
    shapes = {"x": ((1, 2, 4, 4), (2, 2, 8, 8), (4, 2, 16, 16))}
    fast = onnxtrt.convert(graph, {"x": normal(2, 2, 8, 8)}, shapes=shapes, inputs=[{"x": normal(3, 2, 6, 12)}])
    (info,) = fast.report.profiles
    assert info.padded == ["x.shape[0]"] and set(info.not_padded) == {"x.shape[2]", "x.shape[3]"}
    assert [shapes["x"] for shapes in info.shapes] == [[2, 2, 8, 8], [4, 2, 8, 8], [3, 2, 6, 12]]


def test_a_wrong_verdict_is_caught_by_validation_and_the_general_engine_serves(monkeypatch):
    def too_hopeful(known, sample):
        axes = dict.fromkeys("xy", ("x.shape[0]", None))
        return dataclasses.replace(find_padding(known, sample), exact=["x.shape[0]"], axes=axes, reasons={})

    find_padding = profiles.find_padding
    monkeypatch.setattr(profiles, "find_padding", too_hopeful)
    fast = onnxtrt.convert(centred(), shapes=ROWS)
    assert fast.report.passed and not fast.report.profiles and built(fast).padding is None
    assert any("has no fixed profiles" in note and "'y' is off by" in note for note in fast.report.notes)
    x = torch.from_numpy(normal(3, 8))
    torch.testing.assert_close(fast(x)["y"], x - x.mean(0))


def test_the_cache_keeps_the_profiles(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXTRT_CACHE", str(tmp_path))
    graph = proto("(float[b,8] x) => (float[b,8] y) { y = Relu(x) }")
    first, second = (onnxtrt.convert(graph, shapes=ROWS) for _ in range(2))
    assert second.report.environment["builds"] == "0" and second.report.profiles == first.report.profiles
    assert built(second).padding == built(first).padding


def test_inputs_whose_axes_have_different_names_are_padded_together():
    graph = proto("(float[a,8] x, float[b,8] z) => (float[a,8] y) { y = Add(x, z) }")
    fast = onnxtrt.convert(graph, shapes={"x": ((2, 8), (4, 8), (16, 8)), "z": ((2, 8), (4, 8), (16, 8))})
    assert built(fast).padding.axes["z"] == ("x.shape[0]", None)


@pytest.mark.parametrize("overhead", [0, 7, 1000])
def test_the_ladder_is_finer_the_more_the_size_matters(overhead):
    sizes = np.array([s["b"] for s in choose_sizes({"b": (1, 16)}, [{"b": 8}], overhead, 9, lambda sizes: True)])
    calls = np.arange(1, 17)
    assert 8 in sizes and len(sizes) <= (2 if overhead == 1000 else 9)
    assert (overhead + sizes[np.searchsorted(sizes, calls)]).mean() <= 1.2 * (overhead + calls).mean()
