import numpy as np
import pytest

from onnxtrt.precision import choose, lower
from onnxtrt.surgery.speed import PASSES
from onnxtrt.surgery.speed.attention import use_causal_attention
from onnxtrt.surgery.speed.masks import remove_empty_mask, remove_idle_selection, remove_softmax_guard
from tests.graphs import network
from tests.precision.support import build, error
from tests.surgery.speed.support import declines, feed_for, fires, sped_up
from tests.surgery.support import assert_fires, assert_same, operators

f32 = np.float32
LOWEST = np.finfo(f32).min
GUARD = "p = Softmax(t) n = IsNaN(p) g = Where(n, zero, p)"


def attention(masking, length=8, **constants):
    """As the exporter writes scaled_dot_product_attention."""
    shape = f"float[2,2,{length},16]"
    return network(
        f"""({shape} q, float[2,2,16,{length}] k, {shape} v, bool[2,1,{length},{length}] c) => ({shape} y) {{
        a = Mul(q, root) b = Mul(k, root) s = MatMul(a, b) {masking} {GUARD} y = MatMul(g, v) }}""",
        root=f32(0.5),
        zero=f32(0),
        **constants,
    )


def causal(length, diagonal=1, value=-np.inf):
    return np.triu(np.full((length, length), value, f32), diagonal)


def test_the_guard_goes_if_there_is_no_mask():
    net = attention("t = Identity(s)")
    assert "IsNaN" not in operators(assert_fires(remove_softmax_guard, net, feed_for(net)))


@pytest.mark.parametrize("masking", ["t = Add(s, causal)", "m = Where(c, zero, low) t = Add(m, s)"])
def test_masked_attention_keeps_its_guard(masking):
    declines(remove_softmax_guard, attention(masking, causal=causal(8), low=LOWEST))


def test_tensorrt_takes_its_flash_kernel_for_attention_without_a_mask():
    net = sped_up(attention("t = Identity(s)", length=128), *PASSES).network
    assert b"_gemm_mha_v2" in build(lower(net, choose(net, "fp16", [feed_for(net)]))).data


def test_a_mask_of_zeros_goes():
    assert "Add" not in fires(remove_empty_mask, attention("t = Add(s, m)", m=np.zeros((2, 1, 8, 8), f32)))
    declines(remove_empty_mask, attention("t = Add(s, m)", m=causal(8)))


def test_the_test_for_empty_rows_goes_only_if_no_row_is_empty():
    def selection(seen):
        text = "(float[2,3,4] x) => (float[2,3,4] y) { a = Relu(x) y = Where(seen, a, zero) }"
        return network(text, seen=np.array(seen, bool).reshape(3, 1), zero=f32(0))

    assert fires(remove_idle_selection, selection([1, 1, 1])) == ["Relu"]
    declines(remove_idle_selection, selection([0, 1, 1]))


def test_a_causal_mask_over_grouped_heads_becomes_one_attention_node():
    net = network(
        f"""(float[1,6,256,16] q, float[1,2,256,16] k, float[1,2,256,16] v) => (float[1,6,256,16] y) {{
        k1 = Unsqueeze(k, two) k2 = Expand(k1, wide) k3 = Reshape(k2, flat) k4 = Transpose<perm=[0,2,1]>(k3)
        k5 = Reshape(k4, turned) v1 = Unsqueeze(v, two) v2 = Expand(v1, wide) v3 = Reshape(v2, heads)
        a = Mul(q, root) b = Mul(k5, root) s = MatMul(a, b)
        all = Expand(low, square) m = Trilu(all, one) t = Add(s, m) {GUARD} y = MatMul(g, v3) }}""",
        two=[2],
        wide=[1, 2, 3, 256, 16],
        flat=[6, 256, 16],
        turned=[1, 6, 16, 256],
        heads=[1, 6, 256, 16],
        square=[1, 6, 256, 256],
        one=np.int64(1),
        root=f32(0.5),
        zero=f32(0),
        low=LOWEST,
    )
    outcome, feed = sped_up(net, *PASSES), feed_for(net)
    assert operators(outcome.network) == ["Attention"]
    assert {entry.name: entry.count for entry in outcome.rewrites}["use_causal_attention"] == 1
    assert_same(net, outcome.network, [feed])
    lowered = lower(outcome.network, choose(outcome.network, "fp16", [feed]))
    assert b"_gemm_mha_v2" in build(lowered).data and error(net, lowered, feed) < 5e-3


@pytest.mark.parametrize("mask", [causal(256, 2), causal(256).T, causal(256, value=-5), causal(256) + causal(256, 9).T])
def test_other_masks_are_not_taken_for_causal(mask):
    outcome = sped_up(attention("t = Add(s, m)", length=256, m=mask), use_causal_attention)
    assert "use_causal_attention" not in [entry.name for entry in outcome.rewrites]


def test_causal_attention_does_not_wait_for_the_guard_to_go():
    assert "Attention" in fires(use_causal_attention, attention("t = Add(s, m)", length=256, m=causal(256)))
