import numpy as np
import pytest

from onnxtrt.ir.serde import to_graph
from onnxtrt.surgery.speed.selection import select_rows_early
from tests.graphs import network, normal
from tests.surgery.speed.support import declines, feed_for
from tests.surgery.support import assert_fires

BLOCK = """n = LayerNormalization(x, b) m = MatMul(n, w) a = Add(m, b) g = Gelu(a) r = Add(g, x) q = Mul(r, r)
    s = ReduceMean(q, last) z = Div(r, s)"""


def graph(body, outputs, length="6"):
    numbers = {"zero": np.int64(0), "minus": np.int64(-1), "last": [-1], "one": [1], "three": [3], "end": [2**62]}
    weights = {"w": normal(8, 8), "b": normal(8), "by_row": normal(6, 8)}
    return network(f"(float[2,{length},8] x) => ({outputs}) {{ {body} }}", **numbers, **weights)


@pytest.mark.parametrize(
    ("selection", "shape", "length", "rows"),
    [
        ("y = Gather<axis=1>(z, zero)", "2,8", "6", 1),
        ("y = Gather<axis=-2>(z, minus)", "2,8", "n", 1),
        ("y = Slice(z, last, end, one)", "2,1,8", "n", 1),
        ("p = Add(z, by_row) y = Slice(p, one, three, one)", "2,2,8", "6", 2),
        ("t = Transpose<perm=[1,2,0]>(z) y = Gather(t, minus)", "8,2", "6", 1),
    ],
)
def test_only_the_selected_rows_are_computed(selection, shape, length, rows):
    net = graph(f"{BLOCK} {selection}", f"float[{shape}] y", length)
    fast = assert_fires(select_rows_early, net, feed_for(net, n=6))
    product = next(node for node in to_graph(fast).nodes if node.op == "MatMul")
    assert product.outputs[0].shape[1] == rows or length == "n"
    assert fast.nodes[0].op_type == "Slice"


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"{BLOCK} y = Gather<axis=2>(z, zero)", "float[2,6] y"),
        (f"{BLOCK} y = Gather<axis=1>(z, zero)", "float[2,8] y, float[2,6,8] r"),
        ("m = MatMul(x, w) s = Softmax<axis=1>(m) y = Gather<axis=1>(s, zero)", "float[2,8] y"),
        ("m = MatMul(x, w) s = ReduceMean(m, one) z = Sub(m, s) y = Gather<axis=1>(z, zero)", "float[2,8] y"),
        ("m = MatMul(x, w) z = LayerNormalization<axis=1>(m, by_row) y = Gather<axis=1>(z, zero)", "float[2,8] y"),
    ],
)
def test_rows_that_mix_or_are_needed_elsewhere_are_all_computed(body, outputs):
    declines(select_rows_early, graph(body, outputs))
