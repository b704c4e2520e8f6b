import shlex
import sys
import types

import pytest

from onnxtrt.__main__ import main


@pytest.fixture
def command(capfd, monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXTRT_VERBOSE", "")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        capfd.readouterr()
        status = main(shlex.split(line))
        out, err = capfd.readouterr()
        return types.SimpleNamespace(status=status, out=out, err=err)

    return run
