"""Finding the operators whose translation disagrees with PyTorch.

Each operator runs in PyTorch on the inputs that it got in the ONNX graph, so no error is blamed on a later operator.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch

from onnxtrt.core.network import Origin
from onnxtrt.core.program import Mistranslation
from onnxtrt.errors import ConversionError
from onnxtrt.runtime.calling.calls import TorchCall
from onnxtrt.symbolic.registry import registered
from onnxtrt.symbolic.toolkit import Value

Compute = Callable[[Collection[Value]], Mapping[Value, torch.Tensor]]

_BATCH = 64  # operators whose tensors are in memory at once
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}  # of the largest finite magnitude in a result
_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True, eq=False)
class Translation:
    """An FX node and the ONNX values around it. An output is None if nothing reads it or it is a fixed number.

    `call` is None if PyTorch cannot be asked for the same result, as for a random operator.
    """

    node: str
    origin: Origin
    call: TorchCall | None
    inputs: Sequence[Value]
    outputs: Sequence[Value | None]

    @property
    def values(self) -> list[Value]:
        return [value for value in (*self.inputs, *self.outputs) if value is not None]


def leading_to(results: Collection[Value], translations: Sequence[Translation]) -> list[Translation]:
    """The translations that these results depend on and that can be checked, in order."""
    needed, found = set(results), []
    for translation in reversed(translations):
        if not needed.isdisjoint(translation.outputs):
            needed.update(translation.inputs)
            found.append(translation)
    return [translation for translation in reversed(found) if translation.call]


def mistranslations(
    translations: Sequence[Translation], compute: Compute, go_on: Callable[[int], bool], batch: int = _BATCH
) -> Iterator[Mistranslation]:
    """`compute` runs the ONNX graph as far as the given values. The search ends at a translation that cannot run.

    `go_on` is told how many are left, and may end it sooner.
    """
    for start in range(0, len(translations), batch):
        if not go_on(len(translations) - start):
            return
        group = translations[start : start + batch]
        try:
            tensors = compute({value for translation in group for value in translation.values})
        except ConversionError:
            if batch > 1:
                yield from mistranslations(translations[start:], compute, go_on, batch // 2)
            else:
                yield _blame(group[0], "fails to run")
            return
        for translation in group:
            if evidence := _disagreement(translation, tensors):
                yield _blame(translation, evidence)


def _blame(translation: Translation, evidence: str) -> Mistranslation:
    call = translation.call
    assert call is not None
    return Mistranslation(translation.node, call.name, translation.origin, evidence, bool(registered.find(call.target)))


def _disagreement(translation: Translation, tensors: Mapping[Value, torch.Tensor]) -> str:
    assert translation.call is not None
    try:
        wanted = translation.call(*(tensors[value] for value in translation.inputs))
    except (IndexError, RuntimeError, ValueError, ZeroDivisionError):  # an earlier fault has made its inputs invalid
        return ""
    pairs = zip(translation.outputs, wanted, strict=True)
    return next(filter(None, (_difference(tensors[value], want) for value, want in pairs if value is not None)), "")


def _difference(got: torch.Tensor, want: torch.Tensor) -> str:
    if got.shape != want.shape:
        return f"gives the shape {list(got.shape)} where PyTorch gives {list(want.shape)}"
    wrong = got != want
    if want.is_floating_point() and want.numel():
        allowed = _TOLERANCES.get(want.dtype, _TOLERANCE) * float(want.double().nan_to_num(0, 0, 0).abs().max())
        wrong = ~torch.isclose(got.double(), want.double(), rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return ""
    worst = (got[wrong].double() - want[wrong].double()).abs().argmax()
    form = ".6g" if want.is_floating_point() else ""
    return f"gives {got[wrong][worst].item():{form}} where PyTorch gives {want[wrong][worst].item():{form}}"
