import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnxtrt
from onnxtrt import surgery
from tests.conftest import has_gpu
from tests.graphs import normal, proto

ROOT = Path(onnxtrt.__file__).parents[1]
W = normal(3, 4)
RANGE = "--min-shapes x:1x3 --opt-shapes x:2x3 --max-shapes x:4x3"


def save_linear(path="m.onnx", name="x"):
    model = proto("(float[n,3] x) => (float[n,4] y) { m = MatMul(x, w)  y = Tanh(m) }", w=W)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    Path(path).write_bytes(model.SerializeToString())


def save_unbuildable():
    text = (
        "(float[6,6] x) => (float y, float z) { y = Det(x)  e = Exp(x)  u = Unique(e)  z = ReduceMax<keepdims=0>(u) }"
    )
    onnx.save(proto(text), "m.onnx")


def is_plan(path):
    return Path(path).read_bytes()[1:4] == b"trt"


def start(*arguments, **streams):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"}
    return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **streams)


def test_the_engine_goes_beside_the_model_and_nothing_chatters(command):
    Path("mes modèles").mkdir()
    save_linear("mes modèles/réseau 1.ONNX", "/in:0")
    result = command("build 'mes modèles/réseau 1.ONNX' --min-shapes /in:0:1X3 --max-shapes /in:0:4X3")
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith("réseau 1.ONNX: Passed") and "[1..4, 3]" in result.out
    assert is_plan("mes modèles/réseau 1.engine")


def test_trtexec_spellings_and_every_output(command):
    save_linear()
    result = command(
        "build --onnx=m.onnx --minShapes=x:1x3 --optShapes=x:2x3 --maxShapes=x:4x3 --fp16 --saveEngine=m.plan "
        "--save-onnx fixed.onnx --report r.json --workspace 1G --target portable --no-cache --tolerance y:0.05"
    )
    report = json.loads(Path("r.json").read_text())
    assert result.status == 0 and report["passed"] and is_plan("m.plan")
    assert report["precision"][0]["requested"] == "fp16"
    assert report["stages"][1]["outputs"][0]["tolerance"] == 0.05
    onnx.checker.check_model("fixed.onnx")


@pytest.mark.filterwarnings("ignore:.*ONNX Runtime")
def test_data_files_give_the_shapes_and_an_archive_loads(command):
    save_linear()
    for seed in (1, 2):
        np.savez(f"{seed}.npz", x=normal(5, 3, seed=seed, dtype=np.float64))
    assert command("build --inputs 1.npz 2.npz m.onnx -o m.onnxtrt").status == 0
    loaded = onnxtrt.load("m.onnxtrt")
    assert {"sample", "given input 2"} <= set(loaded.report.stages[0].trials)
    np.testing.assert_allclose(loaded(normal(5, 3))["y"], np.tanh(normal(5, 3) @ W), atol=1e-2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "expected one model"),
        ("m.onnx --onnx m.onnx", "expected one model"),
        ("m.onnx --bogus", "--bogus"),
        ("m.onnx --precision int4", "int4"),
        ("m.onnx --fp16 --bf16", "Choose one precision"),
        ("absent.onnx", "does not exist"),
        ("m.engine", "it is a TensorRT engine"),
        ("m.onnx", "--min-shapes x:1x3"),
        ("m.onnx -o ./m.onnx", "overwrite an input"),
        ("m.onnx -o link.engine", "overwrite an input"),
        ("m.onnx --save-onnx m.onnx", "overwrite an input"),
        ("m.onnx --inputs data.json --report data.json", "overwrite an input"),
        ("m.onnx -o absent/m.engine", "no folder"),
        ("m.onnx -o .", "is a folder"),
        ("m.onnx -o m.bin", "End its name in .engine"),
        ("m.onnx --report r.pdf", "End its name in .html"),
        ("m.onnx --reproducer m.onnx/here", "no folder"),
        ("m.onnx --shapes z:1x3", "not an input"),
        ("m.onnx --shapes 'x\n\x1b[2J:1x3'", r"x\n\x1b[2J"),
        ("m.onnx --shapes x:1x3x1", "rank"),
        ("m.onnx --min-shapes x:4x3 --max-shapes x:1x3", "min <= opt <= max"),
        ("m.onnx --inputs data.json", "no input 'z'"),
        ("m.onnx --import absent_module", "absent_module"),
        ("m.onnx --shapes x:1x3 --plugins absent.so", "plugin"),
    ],
)
def test_bad_input_is_one_line_with_status_2_and_writes_nothing(command, tmp_path, line, cause):
    save_linear()
    Path("m.engine").write_bytes(b"ftrt old")
    Path("link.engine").symlink_to("m.onnx")
    Path("data.json").write_text('{"z": [[1, 2, 3]]}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = command(f"build {line}")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert result.err.startswith("onnxtrt-build: error: ") and cause in result.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_that_needs_fallback_is_no_bare_plan(command):
    save_unbuildable()
    Path("m.engine").write_bytes(b"old")
    result = command("build m.onnx --report r.json")
    assert result.status == 3 and "Unique" in result.err and ".onnxtrt" in result.err
    assert Path("m.engine").read_bytes() == b"old"
    assert "Unique" in json.loads(Path("r.json").read_text())["failure"]
    assert "ONNX Runtime" in command("build m.onnx -o m.onnxtrt").out


BAD_PASS = """
import onnxtrt

@onnxtrt.register_pass("Tanh")
def spoil(node, op):
    return op.Sigmoid(node.inputs[0])
"""


def test_an_inaccurate_result_exits_1_with_its_report(command, monkeypatch):
    save_linear()
    monkeypatch.setattr(surgery, "_user_passes", [])
    Path("bad_pass.py").write_text(BAD_PASS)
    result = command(f"build m.onnx {RANGE} --import bad_pass.py --report r.html")
    assert result.status == 1 and "surgery: FAILED" in result.out
    assert "Failed the surgery check" in Path("r.html").read_text()
    assert not Path("m.engine").exists()


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("flag", ["--require-gpu", "--benchmark", "--target current"])
def test_flags_that_need_a_gpu_say_so(command, flag):
    save_linear()
    result = command(f"build m.onnx {RANGE} {flag}")
    assert result.status == 3 and "GPU" in result.err
    assert not Path("m.engine").exists()


@pytest.mark.gpu
def test_benchmark_prints_timings(command):
    save_linear()
    result = command(f"build m.onnx {RANGE} --benchmark --require-gpu")
    assert result.status == 0 and " ms" in result.out


class Scale(torch.nn.Module):
    def forward(self, x):
        return (2 * x).tanh()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_pytorch_files(command):
    batch = torch.export.Dim("batch", min=2, max=6)
    torch.export.save(torch.export.export(Scale(), (torch.randn(2, 3),), dynamic_shapes=({0: batch},)), "m.pt2")
    torch.jit.script(Scale()).save("s.pt")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "weights.pt")
    assert "[2..6, 3]" in command("build m.pt2").out
    assert "--opt-shapes" in command("build s.pt").err
    assert "[1..4, 3]" in command(f"build s.pt {RANGE}").out
    assert is_plan("m.engine") and is_plan("s.engine")
    np.save("x.npy", normal(5, 3, dtype=np.float64))
    assert "[5, 3]" in command("build m.pt2 --inputs x.npy --shapes x:5x3").out
    result = command("build weights.pt")
    assert result.status == 2 and "state dict" in result.err


def test_an_exported_program_with_an_unregistered_operator_suggests_the_import(command):
    with torch.library._scoped_library("cli_test", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "CompositeExplicitAutograd")
        model = Scale()
        model.forward = lambda x: torch.ops.cli_test.twice(x)
        torch.export.save(torch.export.export(model, (torch.ones(2),)), "m.pt2")
    result = command("build m.pt2")
    assert result.status == 2 and "cli_test::twice" in result.err and "--import" in result.err


def test_an_unexpected_error_is_one_line_unless_verbose(command, monkeypatch):
    save_linear()
    monkeypatch.setattr("onnxtrt.pipeline.convert_with", lambda *arguments: 1 / 0)
    result = command("build m.onnx")
    assert (result.status, result.err.count("\n")) == (3, 1) and "ZeroDivisionError" in result.err
    assert "Traceback" in command("build m.onnx --verbose").err


@pytest.mark.parametrize("name", ["build", "diff"])
def test_help_imports_no_heavy_library(name):
    out, err = start("-X", "importtime", "-m", "onnxtrt", name, "--help", stdout=-1, stderr=-1).communicate()
    assert f"usage: onnxtrt-{name}" in out and "exit status" in out
    assert not {line.split("|")[-1].strip() for line in err.splitlines()} & {"numpy", "onnx", "torch", "rich", "jinja2"}


HALF_WRITTEN = """
import time
from onnxtrt.core.files import atomic_open

with atomic_open("m.engine") as file:
    file.write(b"new")
    print("writing", flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_on_a_terminal_ends_the_progress_and_keeps_the_old_output(tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    save_linear()
    Path("slow.py").write_text(HALF_WRITTEN)
    Path("m.engine").write_bytes(b"old")
    screen, terminal = pty.openpty()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
    hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and so would nohup
    with start("-m", "onnxtrt", "build", "m.onnx", "--import", "slow", stdout=-1, stderr=terminal) as process:
        signal.signal(signal.SIGINT, previous), signal.signal(signal.SIGHUP, hangup)
        assert process.stdout.readline() == "writing\n"
        process.send_signal(number)
    shown = os.read(screen, 2**16).decode()
    os.close(screen), os.close(terminal)
    assert process.returncode == 128 + number
    assert "reading m.onnx" in shown and "Traceback" not in shown
    assert Path("m.engine").read_bytes() == b"old" and not list(tmp_path.glob(".*"))
