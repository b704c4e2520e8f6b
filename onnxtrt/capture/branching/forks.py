"""Answering, during one trace, the model's questions about values and dynamic sizes.

1. If one answer is sure to raise an error, the model gets the other, and the question becomes a check on each call.
2. Any other question about values is a fork. The plan says which way this trace goes.
3. A question about sizes is a fork only on the lines that are known to need it. Elsewhere it leaves a guard.
4. Where such a line needs a size as a plain number, as a loop over a small batch does, each value is a fork.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.overrides import TorchFunctionMode

from onnxtrt.capture.branching.raising import only_way_on
from onnxtrt.capture.source import Place, is_users, made_from, place_in
from onnxtrt.capture.tracing import code
from onnxtrt.fx.conditions import ONE_IF, answering, counting, expression_of, traced_value, values_of
from onnxtrt.fx.fakes import is_fake
from onnxtrt.fx.tracer import asking_frame, current_tracer

MOST_FORKS = 12  # on one way through the model
_MOST_VALUES = 8

_TRUTH = (torch.Tensor.__bool__, torch.Tensor.is_nonzero, torch.is_nonzero)
_ASSERTIONS = (torch._assert, torch._assert_async)
_COMPARISONS: dict[Any, Any] = {torch.equal: torch.eq, torch.allclose: torch.isclose}
_COMPARISONS |= {torch.Tensor.equal: torch.eq, torch.Tensor.allclose: torch.isclose}


def _unbind(input: torch.Tensor, dim: int = 0) -> tuple[torch.Tensor, ...] | None:
    size = input.shape[dim]
    if isinstance(size, int) or free_unbacked_symbols(size) or len(values_of(size, _MOST_VALUES)) < 2:
        return None
    return tuple(input.select(dim, index) for index in range(size))


def _split(tensor: torch.Tensor, *args: Any, dim: int = 0, **kwargs: Any) -> tuple[torch.Tensor, ...] | None:
    size, dim = [*args, *kwargs.values(), dim][:2]
    rows = _unbind(tensor, dim) if isinstance(size, int) and size == 1 else None
    return rows and tuple(row.unsqueeze(dim) for row in rows)


# Ways to iterate over a tensor. PyTorch's own operators would fix a dynamic size without asking for it.
_SPLITTING: dict[Any, Any] = {torch.unbind: _unbind, torch.Tensor.unbind: _unbind}
_SPLITTING |= {torch.split: _split, torch.Tensor.split: _split}


@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    """`test` is a truth value with no dimensions, and `expression` is its formula if it comes from symbolic numbers.

    `is_turn` says that it asks for the number of turns of a loop.
    """

    test: torch.Tensor
    answer: bool
    place: Place
    stack_trace: str
    expression: sympy.Basic | None = None
    is_on_sizes: bool = False
    is_turn: bool = False

    @property
    def condition(self) -> sympy.Basic:
        """What holds on the side that was taken."""
        return self.expression if self.answer else sympy.Not(self.expression)


class Questions(TorchFunctionMode):
    """`plan` has the answers to the first forks, and `lines` the places where a question about sizes is one."""

    def __init__(self, plan: Sequence[bool] = (), lines: Collection[str] = ()) -> None:
        super().__init__()
        self.forks: list[Question] = []
        self.checks: list[Question] = []
        self.last_fork: FrameType | None = None
        self._plan, self._lines = plan, lines

    @contextlib.contextmanager
    def listening(self, caller: FrameType) -> Iterator[None]:
        """`caller` is the frame that calls the model."""
        self._caller, self._tracer = caller, current_tracer()
        with answering(self._on_number, self._on_assumption), counting(self._on_count), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not args or not is_fake(args[0]):
            return func(*args, **kwargs)
        if func in _SPLITTING and (parts := _SPLITTING[func](*args, **kwargs)) is not None:
            return parts
        if func in _COMPARISONS and self._is_traced():
            if _COMPARISONS[func] is torch.eq and args[0].shape != args[1].shape:
                return False
            answer = self._ask(_COMPARISONS[func](*args, **kwargs).all(), is_jump=False)
            return func(*args, **kwargs) if answer is None else answer
        if (func in _TRUTH or func in _ASSERTIONS) and statically_known_true(args[0].numel() == 1):
            only = True if func in _ASSERTIONS else None
            if self._is_traced() and (answer := self._ask(args[0], func is _TRUTH[0], only)) is not None:
                return answer if only is None else None
        return func(*args, **kwargs)

    def _on_number(self, condition: torch.SymBool) -> bool | None:
        is_on_sizes = not free_unbacked_symbols(condition)
        if (is_on_sizes and not self._lines) or not self._is_open(condition):
            return None
        if is_on_sizes and self._place().text not in self._lines:
            return None
        return self._fork(condition)

    def _on_count(self, size: torch.SymInt) -> int | None:
        if not self._lines or free_unbacked_symbols(size) or not self._is_traced():
            return None
        values = values_of(size, _MOST_VALUES)
        is_decided = any(fork.expression == expression_of(size == value) for fork in self.forks for value in values)
        if len(values) > 1 and (is_decided or self._place().text in self._lines):
            return next((value for value in values if self._fork(size == value, is_turn=True)), None)
        return None

    def _fork(self, condition: Any, is_turn: bool = False) -> bool | None:
        if isinstance(condition, bool) or statically_known_true(torch.sym_not(condition)):
            return condition is True
        expression = expression_of(condition)
        for fork in self.forks:
            if fork.expression is not None and fork.expression in (expression, sympy.Not(expression)):
                return fork.answer == (fork.expression == expression)
        answer = self._ask(condition, is_jump=True)
        if is_turn and answer is not None:
            self.forks[-1] = dataclasses.replace(self.forks[-1], is_turn=True)
        return answer

    def _on_assumption(self, condition: torch.SymBool) -> None:
        if free_unbacked_symbols(condition) and self._is_open(condition):
            self._ask(condition, is_jump=False, only=True)

    def _is_open(self, condition: torch.SymBool) -> bool:
        """Whether the model itself asks, and the answer is not known."""
        if not is_users(asking_frame(traceback.walk_stack(sys._getframe(2))).f_code.co_filename):
            return False
        is_known = statically_known_true(condition) or statically_known_true(torch.sym_not(condition))
        return not is_known and self._is_traced()

    def _is_traced(self) -> bool:
        """Not in the body of a torch.cond, and not in an experiment that the tracer does not see."""
        return current_tracer() is self._tracer

    def _ask(self, value: Any, is_jump: bool, only: bool | None = None) -> bool | None:
        """`is_jump` says that Python itself asks, and `only` is the one answer after which the call goes on."""
        frames = [frame for frame in self._frames() if is_users(frame.f_code.co_filename)]
        is_number = isinstance(value, torch.SymBool)
        is_on_sizes = is_number and not free_unbacked_symbols(value)
        if not frames and not self._place().text:  # TorchScript has a place, but no frame
            return None
        is_given = only is not None
        if frames and is_jump and not is_given and not is_on_sizes:
            only = only_way_on(frames[0].f_code, frames[0].f_lasti)
        if only is not None and any(map(code.may_catch, frames)):
            if is_given:
                return None
            only = None
        if only is None and len(self.forks) >= MOST_FORKS:
            return None
        if only is not None:
            answer = only
        elif len(self.forks) < len(self._plan):
            answer = self._plan[len(self.forks)]
        else:
            answer = traced_value(value) if is_on_sizes else True
        test = torch.scalar_tensor(value, dtype=torch.bool) if is_number else value.reshape(()).bool().clone()
        stack = "".join(traceback.format_stack(frames[0], limit=1)) if frames else ""
        question = Question(
            test, answer, self._place(), stack, expression_of(value) if is_number else None, is_on_sizes
        )
        if only is None:
            self.forks.append(question)
            self.last_fork = frames[0] if frames else None
        else:
            self.checks.append(question)
            if is_number and not is_given and all(symbol.is_integer for symbol in expression_of(value).free_symbols):
                torch._check(value if answer else torch.sym_not(value))  # the code that follows may rely on it
        return answer

    def _place(self) -> Place:
        return place_in((frame, frame.f_lineno) for frame in self._frames())

    def _frames(self) -> Iterator[FrameType]:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        return itertools.takewhile(lambda frame: frame is not self._caller, frames)


def with_checks(outputs: Sequence[torch.Tensor], checks: Sequence[tuple[torch.Tensor, Question]]) -> list[torch.Tensor]:
    """Makes one of the outputs depend on each check, so that no later stage takes it for dead code."""

    def cost(place: int) -> tuple[bool, bool, int]:
        tensor = outputs[place]
        return bool(free_unbacked_symbols(tensor.shape)), not tensor.is_floating_point(), tensor.dim()

    results, factor = list(outputs), None
    for test, check in checks:
        with made_from(check.stack_trace):
            one = ONE_IF(test if check.answer else ~test)
            factor = one if factor is None else factor * one
    if factor is not None and results:
        place = min(range(len(results)), key=cost)
        with made_from(checks[-1][1].stack_trace):
            factor = factor.to(results[place].dtype)
            results[place] = results[place] & factor if factor.dtype == torch.bool else results[place] * factor
    return results
