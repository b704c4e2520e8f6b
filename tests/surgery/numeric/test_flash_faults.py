"""The workarounds for the flash kernel, and how a workaround finds its release."""

import numpy as np
import pytest
import torch

import onnxtrt
from onnxtrt.precision import choose, lower
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery import operate, repairs
from onnxtrt.surgery.numeric.flash_faults import avoid_flash_kernel, scale_queries_beforehand
from onnxtrt.surgery.speed import PASSES
from onnxtrt.tensorrt_api import CLASSIC, RTX, Fault, Target, known_faults, library
from tests.graphs import network, normal
from tests.precision.support import build
from tests.surgery.one_node import one_node
from tests.surgery.speed.support import feed_for
from tests.surgery.support import apply, assert_declines, assert_fires, assert_same, operators

NAME = avoid_flash_kernel.name
BEFORE = "a = Mul(q, root) b = Mul(k, root) s = MatMul(a, b)"
AFTER = "r = MatMul(q, k) s = Div(r, eight)"


def written_out(scores, masking="t = Add(s, m)", batch=1, heads=2, length=264):
    shape = f"float[{batch},{heads},{length},64]"
    return network(
        f"""({shape} q, float[{batch},{heads},64,{length}] k, {shape} v, float[{length},{length}] m) => ({shape} y) {{
        {scores} {masking} p = Softmax(t) y = MatMul(p, v) }}""",
        root=np.float32(8**-0.5),
        eight=np.float32(8),
        bias=normal(length, length),
        causal=np.triu(np.full((length, length), -np.inf, np.float32), 1),
    )


def causal_layer(*shape, **options):
    return one_node("Attention", *(normal(*shape, seed=seed) for seed in range(3)), opset=23, is_causal=1, **options)


@pytest.mark.parametrize("scores", [BEFORE, AFTER])
def test_an_added_mask_is_kept_from_the_flash_kernel(scores):
    net = written_out(scores, "t = Add(s, bias)")
    feed = feed_for(net)
    after = assert_fires(avoid_flash_kernel, net, feed)
    plans = [build(lower(each, choose(each, "fp16", [feed]))).data for each in (operate(net).network, after)]
    assert [b"_gemm_mha_v2" in plan for plan in plans] == [True, False]


def test_avoiding_the_kernel_hides_no_nan():
    net = written_out(BEFORE)
    feed = feed_for(net)
    feed["m"][3] = -np.inf
    assert np.isnan(Reference(apply(avoid_flash_kernel, net).network).run(feed)["y"][:, :, 3]).all()


@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 2, 4, 16), {}), ((1, 2, 4, 16), {"scale": 0.3}), ((1, 4, 32), {"q_num_heads": 2, "kv_num_heads": 2})],
)
def test_a_causal_layer_gets_a_scale_of_one(shape, options):
    after = assert_fires(scale_queries_beforehand, *causal_layer(*shape, **options))
    assert [attribute.f for attribute in after.nodes[-1].attribute if attribute.name == "scale"] == [1]


def test_attention_with_no_mask_or_few_queries_is_left():
    assert_declines(avoid_flash_kernel, written_out(BEFORE, "t = Identity(s)"))
    assert_declines(avoid_flash_kernel, written_out(BEFORE, length=64))


def test_the_causal_kernel_is_still_chosen():
    net = written_out(BEFORE, "t = Add(s, causal)")
    after = operate(operate(net, faults=Fault).network, [*repairs(), *PASSES], faults=Fault).network
    assert sorted(operators(after)) == ["Attention", "Mul", "Neg", "Transpose"]
    assert_same(net, after, [feed_for(net)])


def test_they_cost_nothing_without_the_faults():
    for net in (written_out(BEFORE), causal_layer(1, 2, 4, 16)[0]):
        assert operators(operate(net).network) == operators(net)


@pytest.mark.parametrize(
    ("flavour", "version", "gpu", "faulty"),
    [
        (RTX, "1.4.0.76", "NVIDIA H100 80GB HBM3", True),
        (RTX, "1.6.1.120", "NVIDIA GH200 480GB", True),
        (RTX, "1.4.0.76", None, True),
        (RTX, "1.4.0.76", "NVIDIA GeForce RTX 4090", False),
        (RTX, "1.7.0.1", None, False),
        (RTX, "1.10.0.1", None, False),
        (CLASSIC, "10.16.0.72", "NVIDIA H200", False),
    ],
)
def test_only_older_rtx_on_hopper_has_the_fault(flavour, version, gpu, faulty):
    assert (Fault.CAUSAL_SCALE in known_faults(flavour, version, gpu)) == faulty


@pytest.mark.skipif(Target(0).flavour != RTX, reason="is about TensorRT-RTX")
def test_a_model_saved_elsewhere_gets_the_workaround_when_it_is_rebuilt(monkeypatch, tmp_path):
    def move_to(gpu):
        for module in ("pipeline.job", "runtime.restoring"):
            monkeypatch.setattr(f"onnxtrt.{module}.find_target", lambda *home: Target(gpu=gpu))

    monkeypatch.setattr(library(RTX), "version", "1.4.0.76")
    move_to("NVIDIA GeForce RTX 4090")
    first = onnxtrt.convert(written_out(BEFORE).to_proto(), precision="fp16")
    first.save(tmp_path / "attention.onnxtrt")
    move_to("NVIDIA H200")
    with pytest.warns(RuntimeWarning, match="built again"):
        second = onnxtrt.load(tmp_path / "attention.onnxtrt")
    assert [NAME in [entry.name for entry in fast.report.rewrites] for fast in (first, second)] == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["causal", "added"])
def test_attention_is_right_at_sizes_that_show_the_faults(form):
    net = causal_layer(4, 6, 512, 64)[0] if form == "causal" else written_out(BEFORE, "t = Add(s, bias)", 2, 9, 1024)
    feed = feed_for(net)
    fast = onnxtrt.convert(net.to_proto(), feed, precision="fp16", fallback=False)
    ((name, want),) = Reference(net).run(feed).items()
    got = fast(**{key: torch.from_numpy(array) for key, array in feed.items()})[name].cpu().numpy()
    assert not fast.report.divergences and np.abs(got - want).max() < 0.02 * np.abs(want).max()
