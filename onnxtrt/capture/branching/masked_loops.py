"""Tracing `for expert in mask.nonzero()`, as a mixture of experts visits those that got a token.

Every turn runs, and what it writes in place counts only where its element of the mask is true. That is right if such
writes are all that a turn leaves behind. Python's variables are checked for that, and so is the traced graph.
"""

from __future__ import annotations

import dis
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from onnxtrt.capture.branching.forks import Questions
from onnxtrt.capture.eager import slots
from onnxtrt.capture.source import NeedsHost, Place, is_users, place_in
from onnxtrt.fx.fakes import SYMBOLIC, is_fake
from onnxtrt.fx.memory import storage_address
from onnxtrt.fx.tracer import current_tracer, node_of
from onnxtrt.runtime.calling.calls import written_arguments

_MOST_TURNS = 72
_MOST_WEIGHTS = 2**24  # in a larger model, running every expert would be slower than leaving the loop in Python
_FINDING = (torch.nonzero, torch.Tensor.nonzero, torch.where)
_FLATTENING = (torch.flatten, torch.Tensor.flatten, torch.Tensor.reshape, torch.Tensor.squeeze, torch.Tensor.view)
_WRITING = ("__setitem__", "__iadd__", "__isub__", "__imul__")


class MaskedLoops(TorchFunctionMode):
    """Call `check` after the model, with its results."""

    def __init__(self, model: torch.nn.Module, questions: Questions) -> None:
        super().__init__()
        self._is_small = sum(weight.numel() for weight in model.parameters()) <= _MOST_WEIGHTS
        self._questions = questions
        self._masks: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}  # by the id of a list of positions
        self._turns: list[tuple[set[Node], set[Node], Place]] = []  # the new tensors of each, and all its nodes
        self._unfinished: list[Place] = []
        self._is_visited: torch.Tensor | None = None  # in the present turn
        self._older: set[int] = set()  # the memory from before that turn
        self._masked: set[Node] = set()  # the writes that count only if their turn does

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_small or torch.compiler.is_dynamo_compiling() or not args or not is_fake(first := args[0]):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        if writes and self._is_visited is not None and storage_address(first) in self._older:
            before, start = first.clone(), len(_nodes())
            result = func(*args, **kwargs)
            first.copy_(torch.where(self._is_visited, first, before))
            self._masked.update(_nodes()[start:])
            return result
        _, version, mask = self._masks.get(id(first), (None, None, None))
        mask = mask if mask is not None and version == first._version else None
        if func is torch.Tensor.unbind and mask is not None and not self._unfinished and (loop := _Loop.at_caller()):
            return self._visits(mask, first.dim(), loop)
        result = func(*args, **kwargs)
        if func in _FINDING and len(args) == 1 and kwargs.keys() <= {"as_tuple"}:
            if first.dim() == 1 and isinstance(first.shape[0], int) and first.shape[0] <= _MOST_TURNS:
                self._note(result[0] if isinstance(result, tuple) else result, first != 0)
        elif func in _FLATTENING and mask is not None and result.dim() == 1:
            self._note(result, mask)
        return result

    def _note(self, positions: torch.Tensor, mask: torch.Tensor) -> None:
        self._masks[id(positions)] = positions, positions._version, mask

    def _visits(self, mask: torch.Tensor, rank: int, loop: _Loop) -> Iterator[torch.Tensor]:
        self._unfinished.append(loop.place)
        variables, asked = loop.variables(), len(self._questions.forks) + len(self._questions.checks)
        for position in range(mask.shape[0]):
            earlier = _nodes()
            self._older, self._is_visited = _memory(earlier), mask[position]
            yield torch.full((1,) * (rank - 1), position)
            self._is_visited, nodes = None, _nodes()[len(earlier) :]
            unmasked = (node for node in nodes if node not in self._masked)
            written = tree_leaves([written_arguments(node.target, node.args, node.kwargs) for node in unmasked])
            has_written = not self._older.isdisjoint(_memory([item for item in written if isinstance(item, Node)]))
            if has_written or slots.differences(variables[0], loop.variables()[0]):
                return
            made = {node for node in nodes if not _memory([node]) <= self._older}
            self._turns.append((made, set(nodes), loop.place))
        if asked == len(self._questions.forks) + len(self._questions.checks):
            self._unfinished.pop()

    def check(self, results: Sequence[torch.Tensor]) -> None:
        """Raises NeedsHost if a loop was left early, or a turn has left anything else behind."""
        returned = {node_of(tensor, current_tracer()) for tensor in results} if self._turns else set()
        leaks = (place for made, turn, place in self._turns if made & returned or _is_read_outside(made, turn))
        if place := next(itertools.chain(self._unfinished, leaks), None):
            way_out = "Loop over all positions, and pick each one's rows with a mask."
            raise NeedsHost("Python code loops over positions that depend on the values in a tensor", place, way_out)


class _Loop:
    """A `for` statement that is about to start."""

    def __init__(self, frame: FrameType, own: set[str]) -> None:
        self.place, self._frame, self._own = place_in([(frame, frame.f_lineno)]), frame, own

    @classmethod
    def at_caller(cls) -> _Loop | None:
        """None unless the user's code is at one, and the variables that it brings in are not used after it."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        frame = next(frame for frame in frames if is_users(frame.f_code.co_filename))
        steps = [step for step in dis.get_instructions(frame.f_code) if step.opname != "EXTENDED_ARG"]
        rest = [step for step in steps if step.offset >= frame.f_lasti]
        if [step.opname for step in rest[:2]] != ["GET_ITER", "FOR_ITER"]:
            return None
        body = [step for step in rest if step.offset < rest[1].argval]
        own = _names([step for step in body if step.opname.startswith("STORE_FAST")]) - frame.f_locals.keys()
        used_after = _names([step for step in rest[len(body) :] if "LOAD_FAST" in step.opname])
        reaches_out = any(step.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "YIELD_VALUE") for step in body)
        return None if reaches_out or own & used_after else cls(frame, own)

    def variables(self) -> tuple[dict[slots.Path, Any], Any]:
        """What the other variables hold, and the objects themselves, so that their ids are not used again."""
        found = slots.walk({name: item for name, item in self._frame.f_locals.items() if name not in self._own})
        plain = {path: item for path, item in found.items() if not isinstance(item, (torch.Tensor, *SYMBOLIC))}
        return {path: id(item) for path, item in found.items()} | slots.outline(plain), found


def _names(steps: Sequence[dis.Instruction]) -> set[str]:
    return set(tree_leaves([step.argval for step in steps]))


def _nodes() -> list[Node]:
    return list(current_tracer().graph.nodes)


def _memory(nodes: Sequence[Node]) -> set[int]:
    return {storage_address(item) for item in tree_leaves([n.meta.get("val") for n in nodes]) if torch.is_tensor(item)}


def _is_read_outside(made: set[Node], turn: set[Node]) -> bool:
    return any(user not in turn for node in made for user in node.users)
