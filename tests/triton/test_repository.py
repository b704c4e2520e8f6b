import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from google.protobuf import text_format

import onnxtrt
from onnxtrt.cli import build
from onnxtrt.tensorrt_api import CLASSIC, Target
from onnxtrt.triton.repository import write_repository
from tests.graphs import integers, normal, proto
from tests.triton.server import serving

pytestmark = pytest.mark.filterwarnings("ignore:onnxtrt")
TABLE, W = normal(50, 8), normal(8, 4)
ROWS = """(int64[n,t] ids, float[n] gain) => (float[n,4] y, float[n] top) {
    e = Gather(table, ids)  m = ReduceMean<keepdims=0>(e, one)  p = MatMul(m, w)
    g = Unsqueeze(gain, one)  y = Mul(p, g)  top = ReduceMax<keepdims=0>(y, one) }"""
RANGE = {"ids": ((1, 1), (2, 5), (8, 16)), "gain": ((1,), (2,), (8,))}


def rows_model():
    return proto(ROWS, table=TABLE, w=W, one=np.int64([1]))


class Centred(torch.nn.Module):
    def forward(self, x, scale):
        return {"centred": (x - x.mean(0)) * scale, "total": x.sum(), "up": x.T > 0, "none": x[:, :0]}


@pytest.fixture(scope="module")
def packages(extras):
    return next(extras.glob("lib/*/site-packages"))


@pytest.fixture(scope="module")
def client(packages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    onnx.save(rows_model(), folder / "rows.onnx")
    shapes = ["--min-shapes", "ids:1x1", "--opt-shapes", "ids:2x5", "--max-shapes", "ids:8x16"]
    sample = normal(2, 3), np.float32(2)
    dynamic = {0: torch.export.Dim("n", min=2, max=6)}, None
    program = torch.export.export(Centred(), tuple(map(torch.tensor, sample)), dynamic_shapes=dynamic)
    torch.export.save(program, folder / "centred.pt2")
    for model in ([f"{folder}/rows.onnx", *shapes], [f"{folder}/centred.pt2"]):
        assert build.main([*model, "--no-cache", "--triton", f"{folder}/repository"]) == 0
    assert not list(folder.glob("*.engine"))
    with serving(packages, folder / "repository", folder) as client:
        yield client


def request(seed):
    rows = 1 + seed % 3
    return {"ids": integers(0, 50, rows, 5 + seed % 2, seed=seed), "gain": normal(rows, seed=seed)}


def assert_right(reply, ids, gain):
    y = TABLE[ids].mean(1) @ W * gain[:, None]
    np.testing.assert_allclose(reply["y"], y, atol=1e-2)
    np.testing.assert_allclose(reply["top"], y.max(1, keepdims=True), atol=1e-2)


def test_concurrent_clients_get_their_own_rows_and_only_a_bad_request_fails(client):
    requests = [request(seed) for seed in range(240)]
    for bad in requests[::40]:
        bad["ids"][0, 0] = 50
    with ThreadPoolExecutor(16) as threads:
        replies = list(threads.map(lambda r: client.infer("rows", ids=r["ids"], gain=r["gain"][:, None]), requests))
    for place, (reply, inputs) in enumerate(zip(replies, requests, strict=True)):
        if place % 40:
            assert_right(reply, **inputs)
        else:
            assert "an index is outside the table" in reply
    assert max(client.batch_sizes("rows")) > 3  # no request has more rows


def test_the_server_goes_on_after_a_shape_out_of_range(client):
    gain = np.float32([[1]])
    assert "converted for [1..8, 1..16]" in client.infer("rows", ids=integers(0, 50, 1, 17), gain=gain)
    assert_right(client.infer("rows", ids=(ids := integers(0, 50, 1, 16)), gain=gain), ids, gain[0])


def test_a_model_whose_rows_mix_is_served_one_request_at_a_time(client):
    assert client.ask("models/centred/config")[1]["max_batch_size"] == 0
    xs = [normal(2 + seed % 4, 3, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda x: client.infer("centred", x=x, scale=np.float32([3])), xs))
    for x, reply in zip(xs, replies, strict=True):
        np.testing.assert_allclose(reply["centred"], 3 * (x - x.mean(0)), atol=1e-2)
        np.testing.assert_allclose(reply["total"], [x.sum()], atol=1e-2)
        assert reply["up"].tolist() == (x.T > 0).tolist() and reply["none"].shape == (len(x), 0)


@pytest.fixture(scope="module")
def converted():
    return onnxtrt.convert(rows_model(), shapes=RANGE)


def test_a_classic_engine_is_a_plan_whose_configuration_meets_tritons_schema(
    converted, packages, tmp_path, monkeypatch
):
    monkeypatch.setattr(Target, "flavour", CLASSIC)
    folder, _ = write_repository(converted, tmp_path, "my model")
    schema = runpy.run_path(packages / "tritonclient/grpc/model_config_pb2.py")
    config = text_format.Parse((folder.parent / "config.pbtxt").read_text(), schema["ModelConfig"]())
    assert (config.name, config.platform, config.max_batch_size) == ("my_model", "tensorrt_plan", 8)
    assert folder == tmp_path / "my_model/1" and (folder / "model.plan").read_bytes()[1:4] == b"trt"
    tensors = [(x.name, list(x.dims), x.HasField("reshape")) for x in (*config.input, *config.output)]
    assert tensors == [("ids", [-1], False), ("gain", [1], True), ("y", [4], False), ("top", [1], True)]
    assert (
        config.HasField("dynamic_batching") and config.instance_group[0].kind == schema["ModelInstanceGroup"].KIND_GPU
    )
    ids = config.model_warmup[0].inputs["ids"]
    assert (list(ids.dims), (folder.parent / "warmup" / ids.input_data_file).stat().st_size) == ([5], 5 * 8)


def test_a_second_build_is_the_next_version_and_loses_nothing(converted, tmp_path):
    write_repository(converted, tmp_path, "m")
    (tmp_path / "m/config.pbtxt").write_text("edited")
    assert write_repository(converted, tmp_path, "m")[0] == tmp_path / "m/2"
    assert {path.name for path in (tmp_path / "m").iterdir()} == {"1", "2", "warmup", "config.pbtxt", "config.pbtxt.1"}
    assert (tmp_path / "m/config.pbtxt.1").read_text() == "edited"
