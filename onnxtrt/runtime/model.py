"""The converted model."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from onnxtrt.core.files import PLAN_SUFFIXES, write_bytes
from onnxtrt.core.options import Tolerance
from onnxtrt.core.program import Host
from onnxtrt.core.segments import TENSORRT
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.report import Report
from onnxtrt.runtime import archive
from onnxtrt.runtime.devices import why_no_gpu
from onnxtrt.runtime.fallback import cpu_notice
from onnxtrt.runtime.part import BuiltPart, PartRunner
from onnxtrt.tensorrt_api import Target

NOT_UPDATABLE = (
    "new weights need the PyTorch model as it was converted, and this one was loaded or came as ONNX. "
    "Convert the model that has the new weights."
)
_NO_GPU = "there is no GPU, so this model runs on ONNX Runtime. Its engines are built, but never ran:"


@dataclasses.dataclass(frozen=True, eq=False)
class Original:
    """What is known of the model that was converted. This is for one that is not at hand; `source` is a file's."""

    source: Mapping[str, Any] | None = None

    def to_dict(self) -> Mapping[str, Any] | None:
        return self.source

    def attribute(self, name: str) -> Any:
        raise AttributeError(name)

    def with_weights(self, converted: ConvertedModel, state_dict: Any) -> ConvertedModel:
        raise InputError(NOT_UPDATABLE)


class ConvertedModel(torch.nn.Module):
    """Called like the original, for inference. `report` says what was done and what was checked.

    Results are on the device of the first argument, and are never overwritten by a later call.
    """

    def __init__(
        self,
        runners: Sequence[PartRunner],
        host: Host | None,
        report: Report,
        target: Target,
        tolerance: Tolerance,
        original: Original,
    ) -> None:
        super().__init__()
        self._original = original
        self.report = report
        self._runners, self._target, self._tolerance = list(runners), target, tolerance
        self._hosts = [host] if host else []  # in a list, so that a host that is a module is not taken for a child
        self._entry = (self._hosts or self._runners)[0].__call__
        self._warning = first_call_notice([runner.part for runner in runners], target)
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._warning:
            message, self._warning = self._warning, ""
            warnings.warn(f"onnxtrt: {message}", RuntimeWarning, stacklevel=5)
        return self._entry(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """As a module's, but hooks are rare and their bookkeeping is a measurable part of a small model's call."""
        if self._forward_hooks or self._forward_pre_hooks or self._warning:
            return super().__call__(*args, **kwargs)
        return self._entry(*args, **kwargs)

    def reset_state(self) -> None:
        """Go back to the state that the model had when it was converted."""
        for host in self._hosts:
            host.reset_state()
        for runner in self._runners:
            runner.reset_state()

    def update_weights(self, state_dict: Mapping[str, Any]) -> None:
        """Take the weights of a model like the original, and check the result. If that fails, the old ones stay."""
        new = self._original.with_weights(self, state_dict)
        vars(self).update({name: vars(new)[name] for name in ("report", "_original", "_runners", "_hosts", "_entry")})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """`load_state_dict`, of this module or of one around it, would otherwise find nothing to load."""
        if own := {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}:
            self.update_weights(own)

    def __getattr__(self, name: str) -> Any:
        """The original's plain attributes, such as `config`, `dtype` and `device`."""
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if not name.startswith("_"):
            with contextlib.suppress(AttributeError):
                return self._original.attribute(name)
        raise AttributeError(
            f"a converted model has no attribute {name!r}. It has the original's plain values, but not its tensors, "
            "submodules or methods; onnxtrt.accelerate keeps those."
        )

    def save(self, path: archive.File) -> None:
        """Write `.onnxtrt` (everything, for `onnxtrt.load`), `.onnx` (the repaired graph) or a bare plan.

        A plan is `.engine`, `.plan` or `.trt`, and needs a model that is one engine. A file object gets `.onnxtrt`.
        """
        if not isinstance(path, str | os.PathLike) or (suffix := Path(path).suffix.lower()) == ".onnxtrt":
            platform, settings = self._target.platform, self._target.settings
            first, *more = (runner.part for runner in self._runners)
            source = self._original.to_dict()
            contents = archive.SavedModel(first, self.report, platform, self._tolerance, settings, source, more)
            archive.write(path, contents)
        elif suffix == ".onnx":
            if (part := self._only_part()).calls:
                raise self._cannot(f"an ONNX file cannot hold the PyTorch calls {', '.join(part.calls)}")
            part.network.save(path)
        elif suffix in PLAN_SUFFIXES:
            segments = self._only_part().reported_segments
            if [segment.backend for segment in segments] != [TENSORRT] or segments[0].plan is None:
                backends = " > ".join(segment.backend for segment in segments)
                raise self._cannot(f"a bare plan is one engine, but this model runs as {backends}")
            if (part := self._only_part()).padding and part.padding.packing and part.bare_plan is None:
                raise self._cannot("this model's engine takes packed rows, and there is no plan without them")
            write_bytes(path, (part.bare_plan or segments[0].plan).data)
        else:
            raise InputError(f"cannot tell what to write to {path}. End its name in .onnxtrt, .engine or .onnx.")

    def extra_repr(self) -> str:
        return " > ".join(segment.backend for segment in self.report.segments)

    def __reduce__(self) -> Any:
        raise InputError("a converted model cannot be pickled or copied. Use save('model.onnxtrt') and onnxtrt.load.")

    def _only_part(self) -> BuiltPart:
        for host in self._hosts:
            raise ConversionError(
                f"this model is not one graph, because part of it stays in Python: {host.reason} ({host.source}). "
                "Save it as .onnxtrt and load it with `into`, or write the branch with torch.where or torch.cond.",
                self.report,
            )
        return self._runners[0].part

    def _cannot(self, cause: str) -> ConversionError:
        return ConversionError(f"{cause}. Save it as .onnxtrt, which holds every segment.", self.report)


def first_call_notice(parts: Sequence[BuiltPart], target: Target) -> str:
    """What to warn of at the first call, if anything."""
    if target.device is None:
        return f"{_NO_GPU} {why_no_gpu()}"
    return cpu_notice(segment for part in parts for segment in part.segments)


@contextlib.contextmanager
def trying_out(model: ConvertedModel) -> Iterator[None]:
    """Calls in this block leave no trace: not in the state, the random generators or the warning for the first call."""
    warning, device = model._warning, model._target.device
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([] if device is None else [device]):
            yield
    finally:
        model._warning = warning
        model.reset_state()
