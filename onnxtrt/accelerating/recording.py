"""Running the job in PyTorch, and noting the calls that its outermost modules get."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from onnxtrt import generation
from onnxtrt.accelerating.standin import copy_of, modules_of
from onnxtrt.capture.arguments import describe_call
from onnxtrt.capture.eager.sandbox import seeded
from onnxtrt.capture.hosting.inner_calls import InnerCall
from onnxtrt.capture.hosting.switch import intercept
from onnxtrt.core.signature import Shape
from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.layout import Constant, Group, groups

if TYPE_CHECKING:
    from onnxtrt.generation.recording import Recording

MOST_FORMS = 3  # of call, for one module; each gets engines of its own, with a copy of the weights
_CALLS_KEPT, _CALLS_ALIKE = 6, 2


def run_job(run: Callable[[Any], Any], subject: Any) -> Any:
    """With the same random numbers each time, and without using up the caller's."""
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with seeded(0), torch.random.fork_rng(gpus), torch.no_grad():
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(0)
        return run(subject)


def seconds_for(run: Callable[[Any], Any], subject: Any) -> tuple[float, Any]:
    start, result = time.perf_counter(), run_job(run, subject)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


@dataclasses.dataclass(eq=False)
class Form:
    """Calls that one graph could serve: a few of them, and the shapes of all."""

    calls: list[InnerCall] = dataclasses.field(default_factory=list)
    shapes: list[dict[str, Shape]] = dataclasses.field(default_factory=list)

    def add(self, call: InnerCall) -> None:
        shapes = call.shapes()
        if len(self.calls) < _CALLS_KEPT and self.shapes.count(shapes) < _CALLS_ALIKE:
            self.calls.append(call)
        self.shapes.append(shapes)


class Recorder:
    """Runs the job on a copy of the subject. The modules in `opened` stay Python, so their submodules are outermost.

    `forms` has the calls of each module, and `generations` what is asked of those that generate text.
    `problems` says why the calls of a module are of no use.
    """

    def __init__(self, subject: Any, run: Callable[[Any], Any], opened: Collection[str]) -> None:
        self.forms: dict[str, list[Form]] = {}
        self.generations: dict[str, Recording] = {}
        self.problems: dict[str, str] = {}
        self._thread = threading.local()
        self.modules = modules_of(copy := copy_of(subject))
        for name, module in self.modules.items():
            if generation.can_generate(module):
                from onnxtrt.generation.recording import Recording

                self.generations[name] = Recording(module)
            if (name not in opened or name in self.generations) and _has_weights(module):
                self._watch(name, module, is_opened=name in opened)
        self.result = run_job(run, copy)

    def _watch(self, name: str, module: torch.nn.Module, is_opened: bool) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_inside", False):
                return original(*args, **kwargs)
            recording = self.generations.get(name)
            if take_result := recording and recording.note(args, kwargs):
                with self._inside():
                    take_result(result := original(*args, **kwargs))
                return result
            if is_opened:
                return original(*args, **kwargs)
            self._note(name, module, args, kwargs)
            with self._inside():
                return original(*args, **kwargs)

        original = intercept(module, call)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False

    def _note(self, name: str, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in self.problems:
            return
        try:
            with torch.inference_mode(False):
                call = InnerCall(*describe_call(module, (args, kwargs)), given=True)
        except InputError as error:
            self.problems[name] = str(error).partition(". ")[0]
            return
        forms = self.forms.setdefault(name, [])
        if not call.tensors:
            self.problems[name] = "it is called without a tensor"
        elif not any(tensor.numel() for tensor in call.tensors.values()):
            return
        elif form := next((form for form in forms if form.calls[0].is_like(call)), None):
            form.add(call)
        elif len(forms) < MOST_FORMS and not any(_passes_sizes(form.calls[0], call) for form in forms):
            forms.append(Form([call], [call.shapes()]))
        else:
            self.problems[name] = "its arguments have another structure, or other Python values, from call to call"


def _passes_sizes(first: InnerCall, second: InnerCall) -> bool:
    """Whether whole numbers change along with the shapes, as an image's size does. Each would need its own engine."""
    numbers = [
        [
            item.value
            for group in groups(Group("dict", dict, call.parameters.arguments))
            for item in group.items.values()
            if isinstance(item, Constant) and type(item.value) is int
        ]
        for call in (first, second)
    ]
    same_tensors = first.tensors.keys() == second.tensors.keys()
    return same_tensors and numbers[0] != numbers[1] and first.shapes() != second.shapes()


def _has_weights(module: torch.nn.Module) -> bool:
    return any(True for tensors in (module.parameters(), module.buffers()) for _ in tensors)
