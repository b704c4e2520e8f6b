import numpy as np
import pytest

from onnxtrt.surgery.indexing.filtered_rows import keep_filtered_rows
from onnxtrt.surgery.indexing.scatter import expand_scatter_reduction
from tests.graphs import integers, network, normal
from tests.surgery.support import apply, assert_declines, assert_fires, assert_same, operators

CONSTANTS = {"zero": 0, "one": 1, "first": [0], "column": [-1, 1], "wide": [1, 3], "w": normal(3, 3)}
FEEDS = [
    {"x": normal(5, 3), "edges": integers(0, 5, 2, 20)},
    {"x": normal(2, 3), "edges": np.int64([[1], [1]])},
    {"x": normal(3, 3), "edges": np.int64([[0, 99, 1], [-1, 99, 2]])},
]
WITHOUT_LOOPS = """a = Gather(edges, zero)  b = Gather(edges, one)  loop = Equal(a, b)  mask = Not(loop)
    found = NonZero(mask)  at = Gather(found, zero)  kept = Gather<axis=1>(edges, at)"""
WITH_NEW_LOOPS = """size = Shape(x)  nodes = Gather(size, zero)  own = Range(zero, nodes, one)
    row = Unsqueeze(own, first)  loops = Concat<axis=0>(row, row)  all = Concat<axis=1>(kept, loops)"""
MESSAGES = """from = Gather(all, zero)  to = Gather(all, one)  sent = Gather(x, from)
    tall = Reshape(to, column)  targets = Expand(tall, wide)"""
ADD = 'y = ScatterElements<reduction="add">(x, targets, new)'


def graph(*lines, outputs="y"):
    text = " ".join([WITHOUT_LOOPS, WITH_NEW_LOOPS, MESSAGES, *lines])
    return network(f"(float[n,3] x, int64[2,e] edges) => ({outputs}) {{ {text} }}", **CONSTANTS)


@pytest.mark.parametrize(
    "lines",
    [
        ("mixed = MatMul(sent, w)  new = Tanh(mixed)", ADD),
        ("new = Neg(sent)", 'y = ScatterND<reduction="max">(x, tall, new)'),
        (
            "shape = Shape(sent)  ones = ConstantOfShape<value=float[1] {1}>(shape)",
            'degree = ScatterElements<reduction="add">(x, targets, ones)',
            "weight = Gather(degree, from)  new = Mul(sent, weight)",
            ADD,
        ),
    ],
    ids=["a layer", "a maximum", "degrees"],
)
def test_self_loops_are_dropped_without_a_size_that_depends_on_the_data(lines):
    before = graph(*lines)
    after = apply(keep_filtered_rows, before, FEEDS).network
    assert "NonZero" not in operators(after)
    assert_same(before, assert_fires(expand_scatter_reduction, after, *FEEDS), FEEDS)


@pytest.mark.parametrize(
    "line",
    [
        "mean = ReduceMean(sent, first)  new = Sub(sent, mean)",
        "new = Softmax<axis=0>(sent)",
        "new = CumSum(sent, zero)",
        "count = Shape<end=1>(sent)  divisor = Cast<to=1>(count)  new = Div(sent, divisor)",
        "order = Concat<axis=1>(loops, kept)  other = Gather(order, zero)  new = Gather(x, other)",
    ],
    ids=["mean", "softmax", "running sum", "count", "another order"],
)
def test_an_operator_that_would_notice_more_rows_stops_it(line):
    assert_declines(keep_filtered_rows, graph(line, ADD), *FEEDS)


def test_rows_that_are_an_output_stay_filtered():
    assert_declines(keep_filtered_rows, graph("new = Neg(sent)", ADD, outputs="y, kept"), *FEEDS)
