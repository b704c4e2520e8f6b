"""What a converted PyTorch model keeps of the original: enough to save it, and to take new weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxtrt.capture.arguments import tensors_in
from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.capture.entry import as_module
from onnxtrt.capture.fingerprint import fingerprint, with_results
from onnxtrt.capture.formats.method import MethodModule
from onnxtrt.capture.formats.quantised import has_packed_weights
from onnxtrt.capture.hosting.host import PythonHost
from onnxtrt.capture.weights import checked_weights, install, skeleton_of, weights_of
from onnxtrt.core.options import Options
from onnxtrt.errors import InputError
from onnxtrt.pipeline.calling import check_calls
from onnxtrt.pipeline.converting import ConvertedPart
from onnxtrt.pipeline.counting.host import count_host
from onnxtrt.pipeline.hosting import check_host
from onnxtrt.pipeline.job import Job, open_job
from onnxtrt.pipeline.updating import Blueprint, continue_report, quick_or_anew
from onnxtrt.report.progress import progress
from onnxtrt.runtime.model import ConvertedModel, Original
from onnxtrt.runtime.part import PartRunner

_CPU = torch.device("cpu")


class Snapshot:
    """A model before its conversion. A thread takes the checksums of its weights meanwhile."""

    def __init__(self, job: Job, model: Any) -> None:
        self._module = copy_model(as_module(model), None, share_weights=True)
        weights = weights_of(self._module)
        for device in {weight.device for weight in weights.values() if weight.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # the thread reads on another stream
        self._fingerprint = job.background.submit(fingerprint, dict(self._module.named_modules()), weights)

    def wait(self) -> None:
        """Before any CUDA graph is captured, since the default stream may then refuse the thread's copies."""
        self._fingerprint.result()

    def original(self, job: Job, host: Any, parts: Sequence[ConvertedPart], home: torch.device) -> PyTorchOriginal:
        saved = with_results(self._fingerprint.result(), (part.task.part for part in parts))
        blueprints = [Blueprint.of(part, self._module.get_submodule(part.built.name)) for part in parts]
        options = dataclasses.replace(job.options, inputs=(), progress=Options.progress)
        return PyTorchOriginal(saved, skeleton_of(self._module), host, blueprints, options, home)


@dataclasses.dataclass(frozen=True, eq=False)
class PyTorchOriginal(Original):
    """`skeleton` has no weights. A model that was loaded has no `blueprints`."""

    skeleton: Any = None
    host: PythonHost | None = None
    blueprints: Sequence[Blueprint] = ()
    options: Options = dataclasses.field(default_factory=Options)
    home: torch.device = _CPU

    def to_dict(self) -> Mapping[str, Any] | None:
        return {**(self.source or {}), **({"host": self.host.to_dict()} if self.host else {})}

    def attribute(self, name: str) -> Any:
        """Python that stays may change its attributes, so those are read from the copy that runs."""
        module = self.host.model if self.host else self.skeleton
        value = getattr(module.owner if isinstance(module, MethodModule) else module, name)
        if (callable(value) and not isinstance(value, type)) or tensors_in(value):
            raise AttributeError(name)
        return value

    def with_weights(self, converted: ConvertedModel, state_dict: Any) -> ConvertedModel:
        if not self.blueprints:
            return super().with_weights(converted, state_dict)
        if has_packed_weights(self.skeleton):
            raise InputError("PyTorch's int8 modules keep their weights packed. Load the new ones, and convert anew.")
        with progress("starting") as show, torch.inference_mode(False):
            module = copy_model(self.skeleton, None, share_weights=True)
            install(own := weights_of(module), checked_weights(state_dict, own))
            options = dataclasses.replace(self.options, progress=show)
            return quick_or_anew(lambda quick: self._updated(converted, module, options, quick))

    def _updated(self, old: ConvertedModel, module: torch.nn.Module, options: Options, quick: bool) -> ConvertedModel:
        with open_job(old.report.model, options, self.home) as job:
            snapshot = Snapshot(job, module)
            snapshot.wait()
            parts = [each.convert(job, module.get_submodule(each.part.name), quick) for each in self.blueprints]
            host = self.host and self.host.with_model(module)
            runners = [PartRunner(part.built, part.executor, self.home) for part in parts]
            original = snapshot.original(job, host, parts, self.home)
            converted = ConvertedModel(runners, host, job.report, job.target, options.tolerance, original)
            if host is None:
                check_calls(parts[0].task, converted)
            else:
                count_host(job, host, runners, host.sample(), self.home)
                check_host(job, converted, host, [part.task.part for part in parts], runners)
            continue_report(old.report, job.report)
            return converted
