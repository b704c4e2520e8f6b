"""Ways in which a model's Python can depend on a value or a dynamic size without leaving a guard in the trace.

1. It catches an error that only the tracer raises, and carries on as if the branch were not there.
2. It is ready to catch an error that an operator raises on some values, which an engine never raises.
3. It turns a value or a size into text, which in a trace is the name of a symbol.
4. It asks whether a truth value `is True`. Such code gets plain ones, which leaves a guard.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from onnxtrt.capture.eager.outside import own_functions
from onnxtrt.capture.source import NeedsHost, is_users, place_in
from onnxtrt.capture.tracing import code
from onnxtrt.fx.fakes import SYMBOLIC
from onnxtrt.fx.origin import LIBRARIES
from onnxtrt.fx.patches import wrap_method
from onnxtrt.fx.tracer import erase_failed_node

_TEXT = (torch.Tensor.__repr__, torch.Tensor.__format__)
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_READS = {"__bool__", "__int__", "__index__", "item"}
_LOOKUPS = {"__getitem__", "__setitem__", "embedding", "gather", "index_select", "one_hot", "scatter", "take"}
_SOLVERS = {"cholesky", "eig", "eigh", "eigvals", "eigvalsh", "inv", "inverse", "lstsq", "multinomial", "solve", "svd"}


class Escapes(TorchFunctionMode):
    """Inside `watching`, it notes the escapes, and gathers in `errors` whatever the tracer raises."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._tests_for_true = any(code.tests_for_true(item.__code__) for item in own_functions(model))
        self.errors: list[BaseException] = []
        self._problems: list[tuple[NeedsHost, str | None]] = []

    @contextlib.contextmanager
    def watching(self, caller: FrameType) -> Iterator[None]:
        """`caller` is the frame that calls the model."""
        self._caller = caller
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrap_method(GuardOnDataDependentSymNode, "__init__", self._note_error))
            for number in SYMBOLIC:
                stack.enter_context(wrap_method(number, "__repr__", self._as_text))
                stack.enter_context(wrap_method(number, "__format__", self._as_text))
            stack.enter_context(wrap_method(torch.SymInt, "__hash__", self._call))
            for number, name in itertools.product(SYMBOLIC[:2], _COMPARISONS) if self._tests_for_true else ():
                stack.enter_context(wrap_method(number, name, _compare))
            yield

    def check(self, cache_keys: Collection[str]) -> None:
        """Raises NeedsHost for an escape. Text made from a size is allowed as a key in one of the model's caches."""
        for problem, text in self._problems:
            if text is None or not any(text in key for key in cache_keys):
                raise problem

    def swallowed(self) -> list[BaseException]:
        """The errors that the model has caught. A traceback starts at the frame that caught it."""
        found = []
        for error in self.errors:
            file = error.__traceback__.tb_frame.f_code.co_filename if error.__traceback__ else "<"
            # Libraries such as einops catch the error for a size that has no hash, and do without their cache.
            if is_users(file) and (code.is_own_file(file) or isinstance(error, GuardOnDataDependentSymNode)):
                found.append(error)
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if func in _TEXT:
            if not self._is_reported():
                self._refuse("Python code turns the values in a tensor into text", "Use the tensor itself.")
            return "tensor(...)"
        if _may_reject_values(func, args):
            frames = (frame for frame in self._frames() if code.is_own_file(frame.f_code.co_filename))
            if any(map(code.catches_errors, frames)):
                way_out = "Test the values with torch.where, or move the work around it into submodules."
                self._refuse("Python code catches an error that depends on the values in a tensor", way_out)
        try:
            result = self._call(func, *args, **(kwargs or {}))
        except Exception:
            erase_failed_node()
            raise
        if self._tests_for_true and func in (torch.Tensor.item, torch.Tensor.tolist):
            return tree_map_only(torch.SymBool, bool, result)
        return result

    def _call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except Exception as error:
            self.errors.append(error)
            raise

    def _note_error(self, initialise: Callable[..., None], error: BaseException, *args: Any) -> None:
        initialise(error, *args)
        self.errors.append(error)

    def _as_text(self, method: Callable[..., str], number: Any, *form: str) -> str:
        for frame in self._frames():
            if is_users(file := frame.f_code.co_filename) and not code.is_standard_library(file):
                break
            if file.startswith(LIBRARIES):
                return method(number, *form)  # PyTorch names a symbol for itself
        else:
            return method(number, *form)
        text = str(number.node)
        if self._is_reported():
            return text
        if free_unbacked_symbols(number):
            self._refuse("Python code turns the values in a tensor into text", "Use the number itself.")
        else:
            self._refuse("Python code turns a dynamic size into text", "Narrow `shapes`, or use the number.", text)
        return text

    def _is_reported(self) -> bool:
        return any(code.only_reports(frame) for frame in self._frames() if is_users(frame.f_code.co_filename))

    def _refuse(self, reason: str, way_out: str, text: str | None = None) -> None:
        place = place_in((frame, frame.f_lineno) for frame in self._frames())
        self._problems.append((NeedsHost(reason, place, way_out), text))

    def _frames(self) -> Iterator[FrameType]:
        """Those of the model, innermost first."""
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if frame is self._caller:
                return
            yield frame


def _compare(method: Callable[..., Any], number: Any, other: Any) -> Any:
    result, asker = method(number, other), sys._getframe(2).f_code
    needs_plain = code.is_own_file(asker.co_filename) and code.tests_for_true(asker)
    return bool(result) if needs_plain and isinstance(result, torch.SymBool) else result


def _may_reject_values(func: Any, args: Any) -> bool:
    name = getattr(func, "__name__", "").removeprefix("linalg_")
    if name in _LOOKUPS:
        indices = tree_leaves(args[1:2] if name.startswith("__") else args)
        return any(torch.is_tensor(item) and item.dtype in (torch.int32, torch.int64) for item in indices)
    return name in _READS or name in _SOLVERS
