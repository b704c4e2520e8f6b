"""Converting a part again for new weights.

The quick way puts them into the exported graph, and repeats every decision. If the trace depended on their values, or
the result fails its checks, the module is traced and converted from the beginning.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from onnxtrt.capture.eager.encoders import keep_padding_zero
from onnxtrt.capture.fingerprint import results_on
from onnxtrt.core.network import Network, initializer
from onnxtrt.core.options import EIGHT_BITS
from onnxtrt.core.program import Part
from onnxtrt.core.tensors import as_tensors, to_numpy
from onnxtrt.errors import AccuracyError, ConversionError
from onnxtrt.pipeline.converting import ConvertedPart, convert_part, repeat_part
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.parts import recaptured, sandbox_for
from onnxtrt.pipeline.recipe import Decisions
from onnxtrt.report import Report
from onnxtrt.runtime.calling.layout import as_real
from onnxtrt.runtime.calling.saved_calls import needs_source

T = TypeVar("T")

_ROOT = "model."  # of the weights' names in an exported graph


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """A part without the module's weights and PyTorch's results. `decisions` is None if they are not known."""

    part: Part
    is_graph_reusable: bool
    decisions: Decisions | None

    @classmethod
    def of(cls, converted: ConvertedPart, module: torch.nn.Module) -> Blueprint:
        part, own, feeds = converted.task.part, _initializers(module), converted.built.feeds
        feeds = feeds if len(feeds) == len(part.trials) else [trial.feed for trial in part.trials]
        trials = [
            dataclasses.replace(t, feed=x, expected=None, computed=None)
            for t, x in zip(part.trials, feeds, strict=True)
        ]
        network = Network(part.network.model, {name: x for name, x in part.network.weights.items() if name not in own})
        # The scales of a quantised graph suit only the weights that they were calibrated for.
        decisions = None if converted.task.job.options.precision in EIGHT_BITS else converted.decisions
        is_reusable = not (part.state or part.reads_weights or any(map(needs_source, part.calls.values())))
        return cls(dataclasses.replace(part, network=network, trials=trials, source=None), is_reusable, decisions)

    def convert(self, job: Job, module: torch.nn.Module, quick: bool) -> ConvertedPart:
        if not (quick and self.is_graph_reusable):
            return convert_part(job, recaptured(job, module, self.part))
        part = self._with_weights(job, module)
        return convert_part(job, part) if self.decisions is None else repeat_part(job, part, self.decisions)

    def _with_weights(self, job: Job, module: torch.nn.Module) -> Part:
        part, own, network = self.part, _initializers(module), self.part.network.copy()
        for tensor in network.model.graph.initializer:
            if tensor.name in own:
                tensor.CopyFrom(initializer(tensor.name, to_numpy(as_real(own[tensor.name].detach())), network.weights))
        with job.step("validate"):
            sandbox = sandbox_for(job, module)
            keep_padding_zero(sandbox.model)
            sandbox.use_gpu(as_tensors(part.trials[0].feed))
            trials = [dataclasses.replace(t, expected=results_on(sandbox, part, t.feed)) for t in part.trials]
        if any(trial.expected is None for trial in trials):
            raise ConversionError("with these weights the model fails on a call, or returns something else.")
        return dataclasses.replace(part, network=network, trials=trials)


def quick_or_anew(update: Callable[[bool], T]) -> T:
    try:
        return update(True)
    except (AccuracyError, ConversionError):
        pass
    return update(False)


def continue_report(earlier: Report, later: Report) -> None:
    later.speed = later.speed or earlier.speed
    later.notes = list(dict.fromkeys([*later.notes, "The weights have been updated, and the checks made again."]))


def _initializers(module: torch.nn.Module) -> Mapping[str, torch.Tensor]:
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {_ROOT + name: tensor for name, tensor in tensors}
