"""The state of PyTorch's tracer while it runs: the graph so far, and the guards on sizes as they are made."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import sympy
import torch
from torch._library.fake_impl import FakeImplCtx
from torch.distributions import Distribution
from torch.fx.experimental import _config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from onnxtrt.fx.patches import patch_attribute

Frames = list[tuple[FrameType, int]]

# The files between Python's `if` and the shape environment.
_MACHINERY = re.compile(
    r"(torch.(__init__|fx.experimental.(symbolic_shapes|sym_node|recording)|_dynamo.utils)|onnxtrt.fx.conditions)\.py$"
)
_SPELLINGS = {"math.trunc": "int", "torch.sym_float": "float", "torch._sym_sqrt": "sqrt", "math.": "", "torch.sym_": ""}


@contextlib.contextmanager
def sizes_may_be_one() -> Iterator[None]:
    """Otherwise a dynamic size is taken never to be 0 or 1, and `if x.shape[0] == 1` leaves no guard.

    Likewise, torchvision's NMS promises at least two boxes, by the default of the method that it counts them with.
    """
    with (
        _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        patch_attribute(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
    ):
        yield


def unchecked_distributions() -> contextlib.AbstractContextManager[None]:
    """A distribution's checks of its arguments are branches that only raise. The public switch is for all threads."""
    return patch_attribute(Distribution, "_validate_args", False)


@contextlib.contextmanager
def only_this_thread_traced() -> Iterator[None]:
    """The tracer wraps two methods of every module in the process. Inside this, other threads get the plain ones."""
    with contextlib.ExitStack() as stack:
        for name in ("__call__", "__getattr__"):
            wrapped = getattr(torch.nn.Module, name)
            stack.enter_context(patch_attribute(torch.nn.Module, name, wrapped, inspect.unwrap(wrapped)))
        yield


def current_tracer() -> Any:
    """None outside a trace. Its `graph` has the nodes so far, and its `root` the tensors that they name."""
    mode = get_proxy_mode()
    return mode.tracer if mode else None


def node_of(tensor: torch.Tensor, tracer: Any) -> torch.fx.Node | None:
    slot = get_proxy_slot(tensor, tracer, None)
    return None if slot is None else slot.proxy.node


def erase_failed_node() -> None:
    """The tracer adds an operator to the graph before it runs it, and leaves it there if it raises."""
    if tracer := current_tracer():
        last = next(iter(reversed(tracer.graph.nodes)))
        if last.op == "call_function" and "val" not in last.meta and not last.users:
            tracer.graph.erase_node(last)


@contextlib.contextmanager
def watching_guards(size: torch.SymInt, listener: Callable[[sympy.Basic, str, Frames], None]) -> Iterator[None]:
    """Tells `listener` of each new guard in the trace that `size` is from, the file that asked for it, and the stack.

    PyTorch has no hook for this, and afterwards the code that asked can no longer be seen.
    """

    class Log(list):
        def append(self, guard: Any) -> None:
            super().append(guard)
            frames = list(traceback.walk_stack(sys._getframe(1)))
            listener(guard.expr, asking_frame(frames).f_code.co_filename, frames)

        def __deepcopy__(self, memo: Any) -> list[Any]:
            return list(self)

    environment: Any = size.node.shape_env
    environment.guards = Log(environment.guards)
    try:
        yield
    finally:
        environment.guards = list(environment.guards)


def asking_frame(frames: Iterable[tuple[FrameType, int]]) -> FrameType:
    """The innermost one that is not part of the way from a question about a size to the shape environment."""
    return next(frame for frame, _ in frames if not _MACHINERY.search(frame.f_code.co_filename))


def is_assertion(frames: Frames) -> bool:
    """Whether `torch._check` made the guard with this stack. Shape rules use it for sizes that they would reject."""
    return _came_through("_check_with", frames)


def is_test(frames: Frames) -> bool:
    """Whether Python made the guard by asking for a truth value, and not for a number as `range` does."""
    return _came_through("__bool__", frames)


def is_about_layout(frames: Frames) -> bool:
    """Whether `Tensor.contiguous` made the guard. It asks from C++, so the innermost frame is that of a mode."""
    frame = asking_frame(frames)
    return frame.f_code.co_name == "__torch_function__" and frame.f_locals.get("func") is torch.Tensor.contiguous


def _came_through(function: str, frames: Frames) -> bool:
    machinery = itertools.takewhile(lambda item: _MACHINERY.search(item[0].f_code.co_filename), frames)
    return any(frame.f_code.co_name == function for frame, _ in machinery)


def as_python(expression: sympy.Basic, symbols: Sequence[str]) -> tuple[Callable[..., Any], str]:
    """A guard as a function of these symbols, and as text. Only PyTorch's printer knows PyTorch's sympy functions."""
    text = PythonPrinter().doprint(expression)
    # PyTorch's own printing of its own expression, compiled because a search evaluates it thousands of times.
    function = eval(f"lambda {', '.join(symbols)}: {text}", {**SYMPY_INTERP, "math": math, "torch": torch})
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return function, text
