import mmap

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxtrt.core.network import Network, Origin, all_nodes, describe, is_random, reads, take_ownership
from tests.graphs import from_proto, network, normal, proto

AFFINE = "(float[1,40] x) => (float[1,40] y) { [product] m = MatMul(x, w)  y = Add(m, b) }"
CONSTANTS = {"w": normal(40, 40), "b": normal(40)}
BRANCH = """(bool c, float[2] x, float[2] z) => (float[2] y) {
    y = If<then_branch = a() => (float[2] t) { r = RandomNormalLike(x)  t = Add(r, x) },
           else_branch = b() => (float[2] z) { }>(c) }"""


def values(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64])
def test_large_weights_leave_the_graph_and_come_back_the_same(dtype):
    model = proto(AFFINE, w=(9 * normal(64, 64)).astype(dtype), b=normal(40))
    light = from_proto(model)
    assert list(light.weights) == ["w"] and light.model.ByteSize() < 1000
    assert light.to_proto() == model


def test_packed_weights_stay_in_the_graph():
    model = proto(AFFINE, w=np.ones((128, 128), ml_dtypes.int4))
    assert from_proto(model).model == model


def test_a_copy_shares_the_arrays_and_nothing_else():
    original = network(AFFINE, **CONSTANTS)
    copy = original.copy()
    assert copy.weights.pop("w") is original.weights["w"]
    copy.nodes[0].op_type = "Mul"
    assert original.nodes[0].op_type == "MatMul"


def test_an_input_with_an_initializer_need_not_be_fed():
    assert network("(float[40] x, float[40] b) => (float[40] y) { y = Add(x, b) }", b=normal(40)).input_names == ["x"]


@pytest.mark.parametrize(("limit", "files"), [(2**20, ["m.onnx"]), (100, ["m.onnx", "m.onnx.data"])])
def test_a_saved_file_is_plain_onnx_with_its_weights_beside_it_if_large(tmp_path, monkeypatch, limit, files):
    monkeypatch.setattr("onnxtrt.core.network.SINGLE_FILE_BYTES", limit)
    constants = CONSTANTS | {"second": normal(50, 50)}
    network(AFFINE, **constants).save(tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == files
    np.testing.assert_equal(values(onnx.load(tmp_path / "m.onnx")), constants)


def test_borrowed_weights_are_copied_once_and_the_others_not_at_all():
    borrowed, own = np.frombuffer(mmap.mmap(-1, 16), np.float32), normal(4)
    first, second = (Network(onnx.ModelProto(), {"borrowed": borrowed, "own": own}) for _ in range(2))
    take_ownership([first, second])
    borrowed[:] = 1
    assert first.weights["borrowed"] is second.weights["borrowed"] and not first.weights["borrowed"].any()
    assert first.weights["own"] is own


def test_bodies_count_for_what_a_node_reads_and_for_whether_it_is_random():
    (branch,) = network(BRANCH).nodes
    assert reads(branch) == ["c", "x", "z"]
    assert [node.op_type for node in all_nodes([branch])] == ["If", "RandomNormalLike", "Add"]
    assert is_random(branch) and not is_random(network(AFFINE).nodes[0])


def test_a_node_is_described_in_the_users_terms():
    named, nameless = network(AFFINE).nodes
    Origin("head", "net.py:3: x @ w").stamp(named)
    assert describe(named) == "MatMul 'product' in head (net.py:3: x @ w)"
    assert describe(nameless) == "Add 'y'"
