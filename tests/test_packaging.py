"""The project as users install it. The new environment borrows its dependencies from this one, to spare gigabytes."""

import os
import re
import shlex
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
from tests.test_docs import examples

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
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", folder=source)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "onnxtrt").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert "onnxtrt/py.typed" in packed


def installed(requirement, folder):
    """The folder of packages in a new environment."""
    venv.create(folder)
    (packages,) = (folder / "lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--ignore-installed"]
    run(folder / "bin/python", "-m", "pip", "install", *flags, requirement, folder=folder)
    return packages


def test_installed_from_a_wheel_it_runs_the_readme_outside_the_checkout(wheel, tmp_path):
    installed(wheel, tmp_path / "env")
    readme = ROOT / "README.md"
    (tmp_path / "example.py").write_text("\n".join([*examples(readme), USE]))
    run(tmp_path / "env/bin/python", "example.py", folder=tmp_path)
    model = proto("(float[n,3,224,224] x) => (float[n,3,1,1] y) { y = GlobalMaxPool(x) }")
    onnx.save(model, tmp_path / "model.onnx")
    for line in re.findall(r"^onnxtrt-.*", readme.read_text(), re.MULTILINE):
        command, *arguments = shlex.split(line, comments=True)
        run(tmp_path / "env/bin" / command, *arguments, folder=tmp_path)
    assert (tmp_path / "model.engine").read_bytes()[1:4] == b"trt"


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url_installs_what_the_wheel_does(wheel, tmp_path):
    source = wheel.parents[1]
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Everything that git does not ignore"]):
        run(*git, *step, folder=source)
    packages = installed(f"git+{source.as_uri()}", tmp_path)
    with zipfile.ZipFile(wheel) as packed:
        names = [name for name in packed.namelist() if ".dist-info/" not in name]
        assert [name for name in names if (packages / name).read_bytes() != packed.read(name)] == []
    run(tmp_path / "bin/onnxtrt-build", "--version", folder=tmp_path)
