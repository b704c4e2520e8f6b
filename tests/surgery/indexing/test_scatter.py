import numpy as np
import pytest
import torch

import onnxtrt
from onnxtrt.surgery.indexing.scatter import (
    expand_scatter_reduction,
    expand_tensor_scatter,
    lengthen_scatter_data,
    lengthen_scattered_rows,
    omit_default_reduction,
)
from tests.graphs import integers, network, normal
from tests.surgery.one_node import ints, needs_opset, normals, one_node
from tests.surgery.support import assert_declines, assert_fires, operators

REDUCTIONS = ["add", "mul", "max", "min"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_repeated_and_negative_indices_are_reduced(reduction):
    data, updates = normals((2, 3), (2, 6)), normals((2, 1), (2, 9), seed=1)
    indices = [integers(-3, 3, 2, 1), integers(-6, 6, 2, 9)]
    case = one_node("ScatterElements", data, indices, updates, axis=-1, reduction=reduction)
    assert "MatMul" not in operators(assert_fires(expand_scatter_reduction, *case))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_index_tuples_are_reduced(reduction):
    data, updates = normals((2, 3, 2), (4, 3, 2)), normals((1, 2, 2), (5, 2, 2), seed=1)
    indices = [integers(-2, 2, 1, 2, 2), integers(-3, 3, 5, 2, 2)]
    assert_fires(expand_scatter_reduction, *one_node("ScatterND", data, indices, updates, reduction=reduction))


def test_updates_may_be_narrower_than_the_data():
    case = one_node("ScatterElements", normal(3, 4), integers(0, 3, 5, 2), normal(5, 2), reduction="mul")
    assert_fires(expand_scatter_reduction, *case)


def test_large_integers_stay_exact():
    data, updates = integers(0, 9, 3), integers(2**40, 2**41, 7)
    assert_fires(expand_scatter_reduction, *one_node("ScatterElements", data, updates % 3, updates, reduction="add"))


def test_infinity_and_nan_stay_in_their_rows():
    updates = np.float32([np.inf, 1, np.nan, 2])
    case = one_node("ScatterElements", normal(4), np.int64([0, 1, 2, 1]), updates, reduction="add")
    assert_fires(expand_scatter_reduction, *case)


@needs_opset(29)
def test_the_mean_counts_the_old_value():
    case = one_node("ScatterElements", normal(4), np.int64([0, 1, 1]), normal(3), opset=29, reduction="mean")
    assert_fires(expand_scatter_reduction, *case)


def test_a_large_graph_is_declined():
    graph = network(
        '(float[9000,8] x, int64[9000,8] i, float[9000,8] u) => (y) { y = ScatterElements<reduction="add">(x,i,u) }'
    )
    assert_declines(expand_scatter_reduction, graph, reason="the limit is")


def test_a_scatter_may_have_more_indices_than_targets():
    marks = np.ones((2, 5), np.float32)
    indices = np.int64([[0, 0, -1, 0, 2], [1, 1, 1, -2, 1]])
    assert_fires(lengthen_scatter_data, *one_node("ScatterElements", normal(2, 3), indices, marks, axis=-1))
    assert_declines(lengthen_scatter_data, *one_node("ScatterElements", normal(2, 5), indices, marks, axis=-1))


def test_a_scatter_may_have_more_indices_than_targets_for_some_sizes_only():
    net = network("(float[4] x, int64[n] at, float[n] new) => (float[4] y) { y = ScatterElements(x, at, new) }")
    feeds = [{"x": normal(4), "at": integers(-4, 4, n), "new": np.ones(n, np.float32)} for n in (1, 9)]
    assert operators(assert_fires(lengthen_scatter_data, net, *feeds)).count("Pad") == 1


@pytest.mark.parametrize("tuples", [[[0], [-1], [0], [0], [-4]], [[0, 1], [-1, -1]] * 7])
def test_more_tuples_than_targets_get_room(tuples):
    marks = np.ones((len(tuples), 3)[: 3 - len(tuples[0])], np.float32)
    result = assert_fires(lengthen_scattered_rows, *one_node("ScatterND", normal(4, 3), np.int64(tuples), marks))
    assert operators(result).count("Pad") == 1
    assert_declines(lengthen_scattered_rows, *one_node("ScatterND", normal(5, 3), np.int64(tuples), marks))


@pytest.mark.gpu
def test_an_engine_marks_every_row_that_many_indices_name():
    class Marked(torch.nn.Module):
        def forward(self, x, rows):
            return x.index_put((rows,), x.new_ones(()))

    x, shapes = torch.randn(500, 4), {"rows": ((1,), (100,), (2000,))}
    fast = onnxtrt.convert(Marked().eval(), (x, torch.randint(500, (100,))), shapes=shapes, fallback=False)
    rows = torch.cat([torch.zeros(1500, dtype=torch.long), torch.arange(250)])
    assert torch.equal(fast(x, rows), Marked()(x, rows))


def test_only_the_default_reduction_is_omitted():
    inputs = normal(4, 3), np.int64([[3], [1]]), normal(2, 3)
    (node,) = assert_fires(omit_default_reduction, *one_node("ScatterND", *inputs, reduction="none")).nodes
    assert not node.attribute
    assert_declines(omit_default_reduction, *one_node("ScatterND", *inputs, reduction="add"))


@pytest.mark.parametrize(("mode", "starts"), [("linear", ints(0, 2)), ("linear", None), ("circular", np.int64([4, 6]))])
def test_a_cache_is_written_from_each_row_s_own_start(mode, starts):
    case = one_node("TensorScatter", normal(2, 5, 3), normals((2, 1, 3), (2, 3, 3)), starts, opset=24, mode=mode)
    assert_fires(expand_tensor_scatter, *case, tolerance=0)
