"""Finding the line of the user's source behind a node, an error, or the need to keep a model in Python."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from onnxtrt.fx.origin import LIBRARIES, OURS, frames_of
from onnxtrt.fx.tracer import current_tracer

_ORIGIN = "onnxtrt.origin"
_STEP = "script_step"  # the name under which the TorchScript interpreter holds the step that it runs


@dataclasses.dataclass(frozen=True)
class Place:
    """`text` is the file, line and code. `names` are the globals that the code uses, and `scope` holds them."""

    text: str = ""
    names: tuple[str, ...] = ()
    scope: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)


class NeedsHost(Exception):
    """The model cannot be one graph. `probes` are inputs on which it takes other branches than on the sample."""

    def __init__(self, reason: str, place: Place, way_out: str, probes: Iterable[dict[str, torch.Tensor]] = ()) -> None:
        super().__init__(reason)
        self.reason, self.place, self.way_out, self.probes = reason, place, way_out, list(probes)


def is_users(file: str) -> bool:
    """Whether it can hold a model's code: the user's own or a package's, but not PyTorch's or ours."""
    return not file.startswith((OURS, *LIBRARIES)) and os.path.basename(file) != "contextlib.py"


def place_in(frames: Iterable[tuple[FrameType, int]]) -> Place:
    """The first of these frames, innermost first, that runs the user's code or a node of their TorchScript."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        if file.startswith(OURS):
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
    if code is None or code.co_filename.startswith(OURS):
        return Place()
    numbers = sorted({line for _, _, line in code.co_lines() if line})
    lines = {number: linecache.getline(code.co_filename, number) for number in numbers}
    number = next((number for number, text in lines.items() if f".{mentioning}" in text), code.co_firstlineno)
    return Place(_text(code.co_filename, number, linecache.getline(code.co_filename, number)))


@contextlib.contextmanager
def made_from(stack_trace: str, modules: Any = None) -> Iterator[None]:
    """Gives the nodes that are traced meanwhile this origin, in place of the interpreter's own lines."""
    tracer = current_tracer() if torch.compiler.is_exporting() else None
    last = next(iter(reversed(tracer.graph.nodes)), None) if tracer else None
    yield
    for node in reversed(tracer.graph.nodes) if tracer else ():
        if node is last:
            break
        node.meta.setdefault(_ORIGIN, (stack_trace, modules))


def restore_origins(program: torch.export.ExportedProgram, root: str) -> None:
    """Make module paths and stack traces start at the user's model, which was traced as the submodule `root`."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            text, modules = node.meta.pop(_ORIGIN, ("", None))
            if stack := node.meta.get("nn_module_stack"):
                inner = {
                    key: (path.removeprefix(root).removeprefix("."), cls)
                    for key, (path, cls) in stack.items()
                    if path.partition(".")[0] == root
                }
                node.meta["nn_module_stack"] = modules or inner or stack
            frames = re.split(r'^ *File "', node.meta.get("stack_trace") or "", flags=re.MULTILINE)[1:]
            text = text or "".join(f'  File "{frame}' for frame in frames if not frame.startswith(OURS))
            if text or frames:
                node.meta["stack_trace"] = text


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0].rstrip('.')[:200]}" if lines else type(error).__name__


def _text(file: str, line: int, code: str) -> str:
    return f"{file}:{line}: {code.strip()}" if code.strip() else f"{file}:{line}"
