import io
import sys

import onnxtrt
from tests.graphs import proto

MODEL = proto("(float[3] x) => (float[3] y) { y = Relu(x) }")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_convert_shows_its_steps_on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    onnxtrt.convert(MODEL)
    assert "surgery" in terminal.getvalue() and "build" in terminal.getvalue()


def test_convert_is_silent_elsewhere(capsys):
    onnxtrt.convert(MODEL)
    assert capsys.readouterr() == ("", "")
