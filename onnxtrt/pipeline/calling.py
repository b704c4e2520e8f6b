"""The last check: calling the converted model as its user will, and comparing the results with the original's."""

from __future__ import annotations

from onnxtrt.core.network import Feed
from onnxtrt.core.options import EIGHT_BITS
from onnxtrt.core.tensors import as_tensors, to_numpy
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.pipeline.task import Task
from onnxtrt.runtime.model import ConvertedModel, trying_out
from onnxtrt.validating.statistics import split

_CALLS_WITHOUT_GPU = 2  # ONNX Runtime has run every trial by now, so these only have to show how calls are passed on


def check_calls(task: Task, model: ConvertedModel) -> None:
    """The calls follow each other, so that the model carries its own state. Results are read after the last call."""
    job, part, validator = task.job, task.part, task.validator
    trials = validator.known_trials[: None if job.has_gpu or part.state else _CALLS_WITHOUT_GPU]
    if job.options.precision in EIGHT_BITS and not part.state:
        trials = split(validator.known_trials)[1] or trials
    if not trials:
        return
    carried = {state.input for state in part.state}
    device = "cpu" if job.target.device is None else f"cuda:{job.target.device}"
    with job.step("validate"), trying_out(model):
        returned = []
        for trial in trials:
            inputs = as_tensors(trial.feed)
            given = {name: tensor.to(device, copy=True) for name, tensor in inputs.items() if name not in carried}
            args, kwargs = part.convention.arguments(given)
            try:
                returned.append(part.convention.outputs(model(*args, **kwargs), args, kwargs))
            except InputError as error:
                message = f"the converted model refuses {trial.label}, which the original takes: {error}"
                raise ConversionError(message) from error
        results: list[Feed] = [{name: to_numpy(tensor) for name, tensor in each.items()} for each in returned]
        with job.references_for(part):
            stage = validator.check_calls(dict(zip(trials, results, strict=True)), job.options.precision)
    job.require([stage])
