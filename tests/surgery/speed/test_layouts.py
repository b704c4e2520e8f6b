import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxtrt.surgery.speed.layouts import merge_layout_chains
from tests.graphs import network
from tests.surgery.speed.support import agrees, declines, fires, sped_up


@st.composite
def shapes(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 4))):
        shape.append(draw(st.sampled_from([size for size in range(1, count + 1) if not count % size])))
        count //= shape[-1]
    return [*shape, count]


@st.composite
def chains(draw):
    shape = first = draw(shapes(draw(st.sampled_from([24, 36, 120]))))
    lines, constants = [], {}
    for i, kind in enumerate(draw(st.lists(st.sampled_from("RRTTG"), min_size=2, max_size=6))):
        if kind == "R" or not shape:
            shape = constants[f"c{i}"] = draw(shapes(math.prod(shape)))
            lines.append(f"x{i + 1} = Reshape(x{i}, c{i})")
        elif kind == "T":
            order = draw(st.permutations(range(len(shape))))
            shape = [shape[axis] for axis in order]
            lines.append(f"x{i + 1} = Transpose<perm={list(order)}>(x{i})")
        else:
            axis = draw(st.integers(-len(shape), len(shape) - 1))
            constants[f"c{i}"] = np.int64(draw(st.integers(-shape[axis], shape[axis] - 1)))
            shape = [size for place, size in enumerate(shape) if place != axis % len(shape)]
            lines.append(f"x{i + 1} = Gather<axis={axis}>(x{i}, c{i})")
    return network(f"(float{first} x0) => (float{shape or ''} x{len(lines)}) {{ {' '.join(lines)} }}", **constants)


@settings(max_examples=200)
@given(chains())
def test_any_chain_keeps_its_values_and_the_rewrite_comes_to_rest(net):
    agrees(merge_layout_chains, net)
    assert not sped_up(sped_up(net, merge_layout_chains).network, merge_layout_chains).rewrites


def test_the_exporters_way_of_transposing_keys_becomes_one_transposition():
    net = network(
        """(float[2,5,3,4] x) => (float[2,3,4,5] y) {
        a = Transpose<perm=[0,2,1,3]>(x) b = Reshape(a, flat) c = Transpose<perm=[0,2,1]>(b) y = Reshape(c, back) }""",
        flat=[6, 5, 4],
        back=[2, 3, 4, 5],
    )
    assert fires(merge_layout_chains, net) == ["Transpose"]


def test_a_reshape_that_cuts_across_transposed_axes_stays():
    text = "(float[2,3] x) => (float[3,2] y) { a = Transpose(x) b = Reshape(a, s) y = Transpose(b) }"
    declines(merge_layout_chains, network(text, s=[2, 3]))
