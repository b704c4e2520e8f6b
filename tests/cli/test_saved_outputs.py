"""`onnxtrt-diff` with a reference that `polygraphy run` saved."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from polygraphy.comparator import RunResults
from polygraphy.json import load_json, save_json

from tests.conftest import has_gpu
from tests.graphs import network, normal

MODEL = "(float[n,8] x) => (float[n,8] y, int64[n,1] best) { h = MatMul(x, w)  y = Tanh(h)  best = ArgMax<axis=1>(x) }"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("polygraphy")
    network(MODEL, w=normal(8, 8)).save(folder / "same.onnx")
    network(MODEL, w=normal(8, 8, seed=1)).save(folder / "other.onnx")
    for flags in (
        "--onnxrt --onnxrt --iterations 3 --save-inputs in.json --save-outputs out.json",
        "--onnxrt --iterations 2 --onnx-outputs mark all --save-inputs ins --save-outputs outs",
    ):
        program = [sys.executable, "-c", "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"]
        line = [*program, "run", "same.onnx", "--input-shapes", "x:[2,8]", *flags.split()]
        subprocess.run(line, cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(autouse=True)
def files(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)


def stages():
    return json.loads(Path("r.json").read_text())["stages"]


def test_every_iteration_of_every_runner_is_compared(command):
    assert command("diff out.json same.onnx --inputs in.json --report r.json").status == 0
    assert [(len(stage["trials"]), len(stage["outputs"])) for stage in stages()] == [(3, 2), (3, 2)]
    assert command("diff out.json other.onnx --inputs in.json").status == 1
    assert command("diff out.json other.onnx --inputs in.json --tolerance y:10").status == 0
    results = RunResults.load("out.json")
    results[1][1][2]["y"] = results[1][1][2]["y"] + np.float32(0.1)
    results.save("out.json")
    assert command("diff out.json same.onnx --inputs in.json --report r.json").status == 1
    assert [stage["passed"] for stage in stages()] == [True, False]
    assert stages()[1]["outputs"][0]["trial"] == "iteration 2"


def test_folders_of_iterations_are_read_and_inner_tensors_are_left_out(command):
    for line in ("outs same.onnx --inputs ins", "--inputs ins/0000000000.json ins/0000000001.json outs same.onnx"):
        result = command(f"diff {line}")
        assert result.status == 0 and "are not outputs of the candidate: h." in result.out
    assert command("diff outs other.onnx --inputs ins").status == 1


def test_a_saved_model_and_a_plan_can_be_the_candidate(command):
    for source, output in (("same", "same.onnxtrt"), ("other", "other.onnxtrt"), ("same", "same.engine")):
        assert command(f"build {source}.onnx --shapes x:2x8 -o {output}").status == 0
    assert command("diff out.json same.onnxtrt --inputs in.json").status == 0
    assert command("diff out.json other.onnxtrt --inputs in.json").status == 1
    assert command("diff out.json same.engine --inputs in.json").status == (0 if has_gpu() else 2)
    save_json([{"x": normal(5, 8)}] * 3, "large.json")
    result = command("diff out.json same.onnxtrt --inputs large.json")
    assert result.status == 2 and "--inputs does not suit same.onnxtrt" in result.err


@pytest.mark.parametrize(("name", "encoding"), [("a.json", "utf-8-sig"), ("a.JSON", "utf-16"), ("a.results", "ascii")])
def test_files_may_have_been_saved_again_or_under_another_name(command, name, encoding):
    for source in ("in", "out"):
        Path(source + name).write_text(Path(f"{source}.json").read_text(), encoding, newline="\r\n")
    assert command(f"diff out{name} same.onnx --inputs in{name}").status == 0


def test_other_values_of_the_same_shape_fail_with_a_hint(command):
    save_json(load_json("in.json")[::-1], "reversed.json")
    result = command("diff out.json same.onnx --inputs reversed.json")
    assert result.status == 1 and "from the same run" in result.out


def test_an_output_that_the_candidate_lacks_fails(command):
    network("(float[n,8] x) => (float[n,8] y) { h = MatMul(x, w)  y = Tanh(h) }", w=normal(8, 8)).save("less.onnx")
    result = command("diff out.json less.onnx --inputs in.json")
    assert result.status == 1 and "it is missing" in result.out


def test_outputs_that_are_all_nan_do_not_pass(command):
    network("(float[2] x) => (float[2] y) { y = Log(x) }").save("log.onnx")
    results = RunResults()
    results.add([{"y": np.full(2, np.nan, np.float32)}])
    results.save("nan.json")
    np.save("x.npy", -np.ones(2, np.float32))
    result = command("diff nan.json log.onnx --inputs x.npy")
    assert result.status == 3 and "nothing was compared" in result.err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("out.json same.onnx", "--save-inputs"),
        ("out.json same.onnx --inputs ins", "3 iterations"),
        ("out.json same.onnx --inputs renamed.json", "there is no input 'z'"),
        ("out.json same.onnx --inputs narrow.json", "the model declares [n, 8]"),
        ("out.json same.onnx --inputs out.json", "holds Polygraphy's outputs"),
        ("in.json same.onnx --inputs in.json", "does not hold the results"),
        ("cut.json same.onnx --inputs in.json", "cannot read saved outputs"),
        ("absent.json same.onnx --inputs in.json", "absent.json"),
        ("out.json same.onnx --inputs in.json --shapes x:2x8", "no graph"),
        ("out.json same.onnx --inputs in.json --tolerance z:1", "not an output"),
        ("outs same.onnx --inputs ins --report outs/0000000000.json", "overwrite an input"),
    ],
)
def test_bad_input_exits_2(command, line, cause):
    save_json([{"z": normal(2, 8)}] * 3, "renamed.json")
    save_json([{"x": normal(2, 7)}] * 3, "narrow.json")
    Path("cut.json").write_text(Path("out.json").read_text()[:300])
    result = command(f"diff {line}")
    assert (result.status, result.err.count("\n")) == (2, 1) and cause in result.err
