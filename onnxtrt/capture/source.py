"""Naming the line of the user's source that keeps a model in Python."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import os
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from onnxtrt.fx.origin import frames_of

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
LIBRARIES = (*(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, sympy, np)), "<")
ORIGIN = "onnxtrt.origin"
_STEP = "script_step"  # the name under which the TorchScript interpreter holds the step that it runs


@dataclasses.dataclass(frozen=True)
class Place:
    """`text` is the file, line and code. `names` are the globals that the code uses, and `scope` holds them."""

    text: str = ""
    names: tuple[str, ...] = ()
    scope: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)


class NeedsHost(Exception):
    """The model cannot be one graph. `probes` are inputs that take it another way than the sample does."""

    def __init__(self, reason: str, place: Place, way_out: str, probes: Iterable[dict[str, torch.Tensor]] = ()) -> None:
        super().__init__(reason)
        self.reason, self.place, self.way_out, self.probes = reason, place, way_out, list(probes)


def is_users(file: str) -> bool:
    """Whether it can hold a model's code: the user's own or a package's, but not PyTorch's or ours."""
    return not file.startswith((_OURS, *LIBRARIES)) and os.path.basename(file) != "contextlib.py"


def place_in(frames: Iterable[tuple[FrameType, int]]) -> Place:
    """The first of these frames, innermost first, that runs the user's code or a node of their TorchScript."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        if file.startswith(_OURS):
            if _STEP in frame.f_code.co_varnames and (found := frame.f_locals[_STEP].source):
                return Place(_text(*found))
        elif is_users(file):
            return Place(_text(file, line, linecache.getline(file, line)), frame.f_code.co_names, frame.f_globals)
    return Place()


def place_of_error(error: BaseException) -> Place:
    return place_in(reversed(list(traceback.walk_tb(error.__traceback__))))


def place_of_node(node: torch.fx.Node) -> Place:
    frames = frames_of(node.meta.get("stack_trace") or "")
    return Place(next((_text(*frame) for frame in frames if not frame[0].startswith(LIBRARIES)), ""))


def place_of_forward(module: torch.nn.Module, mentioning: Any = None) -> Place:
    """The first line of the module's `forward` that mentions an attribute, or else its heading."""
    code = getattr(type(module).forward, "__code__", None)
    if code is None or code.co_filename.startswith(_OURS):
        return Place()
    numbers = sorted({line for _, _, line in code.co_lines() if line})
    lines = {number: linecache.getline(code.co_filename, number) for number in numbers}
    number = next((number for number, text in lines.items() if f".{mentioning}" in text), code.co_firstlineno)
    return Place(_text(code.co_filename, number, linecache.getline(code.co_filename, number)))


@contextlib.contextmanager
def made_from(stack_trace: str, modules: Any = None) -> Iterator[None]:
    """Gives the nodes that are traced meanwhile this origin, in place of the interpreter's own lines."""
    mode = get_proxy_mode() if torch.compiler.is_exporting() else None
    last = next(iter(reversed(mode.tracer.graph.nodes)), None) if mode else None
    yield
    for node in reversed(mode.tracer.graph.nodes) if mode else ():
        if node is last:
            break
        node.meta.setdefault(ORIGIN, (stack_trace, modules))


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0].rstrip('.')[:200]}" if lines else type(error).__name__


def _text(file: str, line: int, code: str) -> str:
    return f"{file}:{line}: {code.strip()}" if code.strip() else f"{file}:{line}"
