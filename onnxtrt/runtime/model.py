"""The converted model."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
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

_NO_GPU = "there is no GPU, so this model runs on ONNX Runtime. Its engines are built, but never ran:"


class ConvertedModel(torch.nn.Module):
    """Called like the original, for inference. `report` says what was done and what was checked.

    Results are on the device of the first argument, and are never overwritten by a later call.
    """

    def __init__(
        self, runners: Sequence[PartRunner], host: Host | None, report: Report, target: Target, tolerance: Tolerance
    ) -> None:
        super().__init__()
        self.report = report
        self._runners, self._target, self._tolerance = list(runners), target, tolerance
        self._hosts = [host] if host else []  # in a list, so that a host that is a module is not taken for a child
        self._entry = (self._hosts or self._runners)[0].__call__
        segments = (segment for runner in self._runners for segment in runner.part.segments)
        self._warning = (
            f"{_NO_GPU} {why_no_gpu()}" if target.device is None else cpu_notice(segments)
        )  # for the first call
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

    def save(self, path: archive.File) -> None:
        """Write `.onnxtrt` (everything, for `onnxtrt.load`), `.onnx` (the repaired graph) or a bare plan.

        A plan is `.engine`, `.plan` or `.trt`, and needs a model that is one engine. A file object gets `.onnxtrt`.
        """
        if not isinstance(path, str | os.PathLike) or (suffix := Path(path).suffix.lower()) == ".onnxtrt":
            platform, settings = self._target.platform, self._target.settings
            contents = archive.SavedModel(self._only_part(), self.report, platform, self._tolerance, settings)
            archive.write(path, contents)
        elif suffix == ".onnx":
            if (part := self._only_part()).calls:
                raise self._cannot(f"an ONNX file cannot hold the PyTorch calls {', '.join(part.calls)}")
            part.network.save(path)
        elif suffix in PLAN_SUFFIXES:
            segments = self._only_part().segments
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
                f"this model cannot be saved, because part of it stays in Python: {host.reason} ({host.source}). "
                "Convert and save its submodules one by one, or write the branch with torch.where or torch.cond.",
                self.report,
            )
        return self._runners[0].part

    def _cannot(self, cause: str) -> ConversionError:
        return ConversionError(f"{cause}. Save it as .onnxtrt, which holds every segment.", self.report)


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
