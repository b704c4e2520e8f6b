import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.conftest import has_gpu
from tests.graphs import normal, proto


def save_chain(path, changed=None):
    nodes = " ".join(f"m{i} = MatMul(t{i}, w{i})  t{i + 1} = Tanh(m{i})" for i in range(50))
    weights = {f"w{i}": np.linalg.qr(normal(8, 8, seed=i + 100 * (i == changed)))[0] for i in range(50)}
    model = proto(f"(float[n,8] t0) => (float[n,8] t50) {{ {nodes} }}", **weights)
    for index, node in enumerate(model.graph.node):
        node.name = f"/layers.{index // 2}/{node.op_type}"
    onnx.save(model, path)


def test_equal_files_exit_0(command):
    save_chain("a.onnx")
    np.save("x.npy", normal(2, 8))
    result = command("diff a.onnx a.onnx --inputs x.npy")
    assert (result.status, result.err) == (0, "") and "Passed" in result.out


def test_a_changed_weight_exits_1_and_names_its_layer(command):
    save_chain("a.onnx")
    save_chain("b.onnx", changed=31)
    result = command("diff a.onnx b.onnx --shapes t0:2x8 --report r.json --reproducer small")
    assert result.status == 1 and "in layers.31" in result.out
    assert json.loads(Path("r.json").read_text())["divergences"][0]["first"]["node"]["module"] == "layers.31"
    assert list(Path("small").rglob("*.onnx"))
    assert command("diff a.onnx b.onnx --shapes t0:2x8 --tolerance 100").status == 0


def test_a_saved_model_and_a_plan_can_be_the_candidate(command):
    save_chain("a.onnx")
    for output in ("a.onnxtrt", "a.engine"):
        assert command(f"build a.onnx --shapes t0:2x8 -o {output}").status == 0
    assert command("diff a.onnx a.onnxtrt --shapes t0:2x8").status == 0
    result = command("diff a.onnx a.engine --shapes t0:2x8")
    assert result.status == 0 if has_gpu() else result.status == 2 and "GPU" in result.err


@pytest.mark.parametrize(
    ("line", "cause"),
    [("a.onnx", "two models"), ("a.onnx absent.onnx", "does not exist"), ("a.onnx a.onnx", "--min-shapes")],
)
def test_bad_input_exits_2(command, line, cause):
    save_chain("a.onnx")
    result = command(f"diff {line}")
    assert (result.status, result.err.count("\n")) == (2, 1) and cause in result.err
