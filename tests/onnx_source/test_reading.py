import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from onnxtrt import InputError, OnnxTrtError
from onnxtrt.core.network import Origin, all_nodes, locate_weight
from onnxtrt.onnx_source import open_onnx, read_network
from onnxtrt.reference.runner import Reference
from tests.graphs import normal, proto

X, W = normal(2, 80), normal(80, 80)


def linear():
    return proto("(float[2,80] x) => (float[2,80] y) { m = MatMul(x, w)  y = Relu(m) }", w=W)


def assert_is_linear(network):
    np.testing.assert_allclose(Reference(network).run({"x": X})["y"], np.maximum(X @ W, 0), atol=1e-4)


def refusal(model):
    with pytest.raises(InputError) as caught:
        read_network(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def save_external(folder, model=None, **options):
    folder.mkdir(exist_ok=True)
    onnx.save(model or linear(), folder / "m.onnx", save_as_external_data=True, location="m.data", **options)
    return folder / "m.onnx"


def point_data_at(path, location):
    model = onnx.load(path, load_external_data=False)
    locate_weight(model.graph.initializer[0], location=location)
    path.write_bytes(model.SerializeToString())


def test_nodes_are_sorted_and_named_and_the_callers_model_is_untouched():
    model = proto("(float[2] x) => (float[2] y) { y = Add(b, a)  b = Neg(a)  c = Abs(x)  a = Exp(c) }")
    model.graph.node[0].name = model.graph.node[1].name = "same"
    model.graph.node[2].name = "same_1"
    before = model.SerializeToString()
    network = read_network(model)
    assert [node.op_type for node in network.nodes] == ["Abs", "Exp", "Neg", "Add"]
    assert [node.name for node in network.nodes] == ["same_1", "Exp_3", "same_1_", "same"]
    assert model.SerializeToString() == before


def test_a_node_follows_what_its_body_captures():
    model = proto("""(bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] t) { t = Neg(u)  u = Abs(late) },
                   else_branch = b () => (float[2] e) { e = Identity(x) }>
        late = Exp(x) }""")
    assert [node.op_type for node in all_nodes(read_network(model).nodes)] == ["Exp", "If", "Abs", "Neg", "Identity"]


def test_a_long_chain_in_reverse_order_is_sorted():
    model = proto("(float[2] t0) => (float[2] t3000) {}")
    model.graph.node.extend(helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in reversed(range(3000)))
    assert [node.input[0] for node in read_network(model).nodes] == [f"t{i}" for i in range(3000)]


def test_external_data_stays_out_of_the_graph_and_survives_its_file(tmp_path):
    network = read_network(save_external(tmp_path / "modèle 1"))
    (tmp_path / "modèle 1" / "m.data").write_bytes(bytes(W.nbytes))
    assert network.model.ByteSize() < 1000
    assert_is_linear(network)


@pytest.mark.parametrize("external", [False, True])
def test_large_constants_in_nodes_and_bodies_are_held_apart(tmp_path, external):
    model = proto("""(float[2,80] x, bool c) => (float[2,80] y) {
        m = MatMul(x, k)
        y = If(c) <then_branch = a () => (float[2,80] t) { t = MatMul(m, w) },
                   else_branch = b () => (float[2,80] e) { e = MatMul(m, w) }> }""")
    for attribute, factor in zip(model.graph.node[1].attribute, (2, 3), strict=True):
        attribute.g.initializer.append(numpy_helper.from_array(factor * W, "w"))
    model.graph.node.append(helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(W)))
    network = read_network(save_external(tmp_path, model, convert_attribute=True) if external else model)
    assert network.model.ByteSize() < 2000
    for choice, factor in ((True, 2), (False, 3)):
        result = Reference(network).run({"x": X, "c": np.array(choice)})["y"]
        np.testing.assert_allclose(result, X @ W @ W * factor, atol=1e-2)


def test_packed_external_weights_are_unpacked(tmp_path):
    model = proto("(float s) => (float[5] y) { y = DequantizeLinear(q, s) }", opset=21)
    model.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [5], b"\x21\xf3\x07", raw=True))
    network = read_network(save_external(tmp_path, model, size_threshold=0))
    assert Reference(network).run({"s": np.array(1, np.float32)})["y"].tolist() == [1, 2, 3, -1, 7]


def test_a_model_and_its_data_may_both_be_links_into_a_download_cache(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "1a"), ("m.data", "2b")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert_is_linear(read_network(tmp_path / "snapshot" / "m.onnx"))


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "linked folder"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    path, outside = save_external(tmp_path / "model"), tmp_path / "other.data"
    outside.write_bytes(W.tobytes())
    (tmp_path / "model" / "link").symlink_to(outside)
    (tmp_path / "model" / "up").symlink_to(tmp_path)
    ways = {"relative": "../other.data", "absolute": str(outside), "link": "link", "linked folder": "up/other.data"}
    point_data_at(path, ways[way])
    assert "outside the model's folder" in refusal(path)


def test_missing_short_and_unfetched_external_data_are_told_apart(tmp_path):
    path, data = save_external(tmp_path), tmp_path / "m.data"
    assert "Pass the model's path" in refusal(onnx.load(path, load_external_data=False))
    data.write_bytes(W.tobytes()[:-4])
    assert "truncated" in refusal(path)
    data.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(path)
    data.unlink()
    assert "'m.data' is missing" in refusal(path)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"Hello, world.\n", "not an ONNX model"),
        (linear().SerializeToString()[:5000], "truncated"),
        (linear().SerializeToString()[:-6], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (pickle.dumps({"weight": [1.0]}), "state dict"),
        (b"\x08" + bytes(7) + b'{"a": 1}', "safetensors"),
        (b"ftrt" + bytes(100), "TensorRT engine"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, contents, cause):
    (tmp_path / "m.onnx").write_bytes(contents)
    assert cause in refusal(tmp_path / "m.onnx")


def test_what_is_not_a_plain_file_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    with zipfile.ZipFile(tmp_path / "weights.onnx", "w") as archive:
        archive.writestr("weights/data.pkl", b"")
    assert "not a plain file" in refusal(tmp_path / "pipe.onnx")
    assert "a folder" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "absent.onnx")
    assert "state dict" in refusal(tmp_path / "weights.onnx")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Abs(b)  a = Add(x, b)  b = Add(x, a)", "cycle through Add"),
        ("y = Add(x, y)", "cycle through Add"),
        ("y = Add(x, ghost)", "'ghost', which nothing defines"),
        ("z = Abs(x)", "'y', which nothing defines"),
        ("y = Abs(x)  y = Neg(x)", "'y' twice"),
    ],
)
def test_a_malformed_graph_is_refused(nodes, cause):
    assert cause in refusal(proto(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_a_function_that_calls_itself_is_refused():
    model = proto("(float[2] x) => (float[2] y) { y = my.F(x) }")
    model.functions.append(helper.make_function("my", "F", ["x"], ["y"], model.graph.node, model.opset_import))
    assert "'F' calls itself" in refusal(model)


@pytest.mark.parametrize("depth", [25, 200])
def test_nesting_beyond_the_limit_is_refused(tmp_path, depth):
    model = proto("(bool c) => (float y) {}")
    graph = model.graph
    for _ in range(depth + 1):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert "nested more than 24 deep" in refusal(model)
    assert "nested more than 24 deep" in refusal(tmp_path / "m.onnx")


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_opens_or_raises_an_error_of_ours(tmp_path, data):
    model = proto("(float[n,2] x) => (float[n,2] y) { m = Add(x, w)  y = Elu<alpha=2.0>(m) }", w=normal(2))
    damaged = bytearray(model.SerializeToString())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    (tmp_path / "m.onnx").write_bytes(damaged)
    try:
        assert open_onnx(tmp_path / "m.onnx", normal(3, 2)).trials
    except OnnxTrtError as error:
        assert str(error)


PYTHON_TRACE = """File "/home/me/net.py", line 30, in forward
    return self.block(x)
  File "C:\\code\\block.py", line 7, in forward
    y = self.act(x)
  File "/lib/site-packages/torch/nn/modules/activation.py", line 143, in forward
    return F.relu(input)"""
SCRIPT_TRACE = "/lib/torch/nn/functional.py(1500): relu\n/home/me/block.py(7): forward\n/home/me/net.py(30): forward\n"


@pytest.mark.parametrize(
    ("name", "doc", "metadata", "origin"),
    [
        (
            "node_relu",
            "",
            {"name_scopes": "['', 'block', 'block.act', 'relu']", "stack_trace": PYTHON_TRACE},
            Origin("block.act", "block.py:7: y = self.act(x)"),
        ),
        ("/layer1/layer1.0/act/Relu", SCRIPT_TRACE, {}, Origin("layer1.0.act", "block.py:7")),
        ("/encoder/layer.3/Relu_1", "", {}, Origin("encoder.layer.3")),
        ("Relu_5", "a remark", {}, Origin()),
    ],
)
def test_origins_come_from_what_exporters_leave(name, doc, metadata, origin):
    model = linear()
    model.graph.node[1].name, model.graph.node[1].doc_string = name, doc
    helper.set_metadata_props(model.graph.node[1], {f"pkg.torch.onnx.{key}": text for key, text in metadata.items()})
    assert Origin.of(read_network(model).nodes[1]) == origin
