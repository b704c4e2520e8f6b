"""Finding the inputs for which it matters whether they are one tensor or two, as under `if x is y`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch

from onnxtrt.capture.eager import outside, slots
from onnxtrt.capture.eager.sandbox import EagerRun, Sandbox
from onnxtrt.capture.source import is_users
from onnxtrt.capture.tracing import code
from onnxtrt.core.signature import ShapeRange, within
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.runtime.calling.python import Parameters

_PAIRS = 12


def must_differ(
    start: Sandbox, parameters: Parameters, sample: Tensors, ranges: Mapping[str, ShapeRange], first: EagerRun
) -> tuple[tuple[str, ...], ...]:
    """Groups of inputs that a graph, which sees only their values, must get as separate tensors."""

    def can_replace(one: str, other: str) -> bool:
        return sample[one].dtype == sample[other].dtype and within(sample[one].shape, *ranges[other][::2])

    def matters(group: tuple[str, ...]) -> bool:
        tensors = sample | dict.fromkeys(group, sample[group[0]])
        same, apart = (start.fork().attempt(parameters, tensors, aliased) for aliased in (group, ()))
        return bool(same or apart) and not (same and apart and same.agrees_with(apart))

    pairs = [
        (one, other) if can_replace(one, other) else (other, one)
        for one, other in itertools.combinations(sample, 2)
        if can_replace(one, other) or can_replace(other, one)
    ]
    if pairs and not _tests_identity(start.model):
        pairs = [pair for pair in pairs if not first.written.isdisjoint(pair)]
    if len(pairs) <= _PAIRS:
        return tuple(filter(matters, pairs))
    groups = {frozenset(name for name in sample if can_replace(one, name)): one for one, _ in pairs}
    return tuple(filter(matters, ((one, *sorted(group - {one})) for group, one in groups.items())))


def may_recognise_inputs(first: EagerRun, warm: Sandbox) -> bool:
    """Whether the model keeps an input, and has code that can ask in a later call if it is given that tensor again."""
    kept = [slots.walk(root) for root in (warm.model, [contents for _, contents in warm.outside.contents.values()])]
    given = set(map(id, first.inputs.values()))
    return any(id(value) in given for values in kept for value in values.values()) and _tests_identity(warm.model)


def _tests_identity(model: torch.nn.Module) -> bool:
    """PyTorch's own layers do so only to save work."""
    own = [item.__code__ for item in outside.own_functions(model)]
    forwards = (getattr(type(module).forward, "__code__", None) for module in model.modules())
    return any(code.tests_identity(body) for body in {*own, *forwards} if body and is_users(body.co_filename))
