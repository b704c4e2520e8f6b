"""The project as users install it. The new environment borrows its dependencies from this one, to spare gigabytes."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import onnx
import pytest

from tests.graphs import proto

ROOT = Path(__file__).parents[1]

USE = """
import onnxtrt, sys, torch
assert onnxtrt.__file__.startswith(sys.prefix), onnxtrt.__file__
model, x = torch.nn.Linear(3, 2).eval(), torch.ones(1, 3)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="onnxtrt")(x), model(x), rtol=0, atol=1e-2)
"""


def run(*command, folder):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "onnxtrt", source / "onnxtrt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", folder=source)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "onnxtrt").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert "onnxtrt/py.typed" in packed


def test_installed_it_does_the_main_job_outside_the_checkout(wheel, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install = ["--python", python, "install", "--no-deps", "--no-index", wheel]
    run(sys.executable, "-m", "pip", *install, folder=tmp_path)
    (packages,) = (tmp_path / "env/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    onnx.save(proto("(float[3] x) => (float[3] y) { y = Relu(x) }"), tmp_path / "net.onnx")
    run(tmp_path / "env/bin/onnxtrt-build", "net.onnx", "--report", "net.html", folder=tmp_path)
    assert (tmp_path / "net.engine").read_bytes()[1:4] == b"trt"
    run(python, "-c", USE, folder=tmp_path)
