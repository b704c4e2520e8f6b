import numpy as np
import pytest

from onnxtrt.surgery.speed import PASSES, products
from tests.graphs import network, normal
from tests.surgery.speed.support import declines, feed_for, fires, sped_up
from tests.surgery.support import assert_same, operators

WEIGHTS = {f"w{i}": normal(16, 16, seed=i) / 4 for i in range(4)} | {"b": normal(16), "narrow": normal(16, 8)}


def graph(text, **constants):
    return network(text, **WEIGHTS, **constants)


def test_projections_with_and_without_bias_become_one_product():
    net = graph("""(float[n,5,16] x) => (float[n,5,16] q, float[n,5,8] k, float[n,5,16] v) {
        m = MatMul(x, w0) q = Add(b, m) k = MatMul(x, narrow) v = MatMul(x, w1) }""")
    found = fires(products.merge_projections, net, n=2)
    assert (found.count("MatMul"), found.count("Split")) == (1, 1)


def test_projections_are_merged_also_where_one_group_feeds_another():
    net = graph("""(float[5,16] x) => (float[5,16] y) {
        g = Gemm<transB=1>(x, w0, b) h = MatMul(x, w2) u = MatMul(x, w1)
        c = MatMul(u, w2) d = MatMul(u, w3) e = MatMul(u, w0) y = Sum(g, h, c, d, e) }""")
    assert fires(products.merge_projections, net).count("MatMul") == 2


def test_a_scaled_gemm_is_not_a_plain_layer():
    net = graph("""(float[5,16] x) => (float[5,16] y) {
        g = Gemm<alpha=2.0>(x, w0) u = MatMul(x, w1) v = MatMul(x, w2) y = Sum(g, u, v) }""")
    declines(products.merge_projections, net)


@pytest.mark.parametrize(
    "parts",
    [
        "q0, k0, v0 = Split<axis=2>(m, sizes)",
        "q0 = Slice(m, a, c, last) k0 = Slice(m, c, d, last) v0 = Slice(m, d, e, last)",
    ],
)
def test_heads_are_cut_before_the_split(parts):
    net = graph(
        f"""(float[n,5,16] x) => (float[n,5,4,4] q, float[n,5,2,4] k, float[n,5,2,4] v) {{
        m = MatMul(x, packed) {parts} q = Reshape(q0, four) k = Reshape(k0, two) v = Reshape(v0, two) }}""",
        a=[0],
        c=[16],
        d=[-8],
        e=[99],
        last=[-1],
        packed=normal(16, 32),
        sizes=[16, 8, 8],
        four=[0, 0, 4, 4],
        two=[0, 0, 2, 4],
    )
    assert fires(products.split_after_heads, net, n=2).count("Reshape") == 1


def test_multihead_attention_is_left_with_one_transposition_for_each_operand():
    parts = " ".join(
        f"{t}0 = Gather(p4, i{i}) {t}1 = Reshape({t}0, heads) {t} = Transpose<perm=[{order}]>({t}1)"
        for i, (t, order) in enumerate({"q": "1,2,0,3", "k": "1,2,3,0", "v": "1,2,0,3"}.items())
    )
    net = graph(
        f"""(float[3,5,16] x) => (float[3,5,16] y) {{
        t = Transpose<perm=[1,0,2]>(x) p0 = MatMul(t, packed) p1 = Add(p0, bias) p2 = Reshape(p1, three)
        p4 = Transpose<perm=[2,0,1,3]>(p2) {parts} s = MatMul(q, k) w = Softmax(s) a = MatMul(w, v)
        a1 = Transpose<perm=[2,0,1,3]>(a) a2 = Reshape(a1, rows) o = Gemm<transB=1>(a2, w0, b) o1 = Reshape(o, back)
        o2 = Transpose<perm=[1,0,2]>(o1) y = Add(o2, x) }}""",
        packed=normal(16, 48) / 4,
        bias=normal(48),
        three=[5, 3, 3, 16],
        heads=[5, 3, 2, 8],
        rows=[15, 16],
        back=[5, 3, 16],
        **{f"i{i}": np.int64(i) for i in range(3)},
    )
    fast = sped_up(net, *PASSES).network
    assert_same(net, fast, [feed_for(net)])
    assert [operators(fast).count(op) for op in ("Transpose", "Slice", "Gather", "Gemm")] == [4, 3, 0, 0]


def test_a_transposition_of_the_summed_axis_does_not_cross_a_layer():
    net = graph("""(float[3,16,16] x) => (float[16,3,16] y) {
        t = Transpose<perm=[0,2,1]>(x) m = MatMul(t, w0) y = Transpose<perm=[2,0,1]>(m) }""")
    declines(products.gather_transposes, net)
