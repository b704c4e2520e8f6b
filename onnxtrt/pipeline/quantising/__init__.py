"""From a float graph to a Q/DQ graph that is close enough to it.

The Q/DQ graph then goes through the pipeline in fp16 as the original, just as a model that arrives quantised does. So
the engine is compared with it closely, and it alone is compared with the user's model statistically.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence

from onnxtrt import precision, surgery
from onnxtrt.core.network import Network
from onnxtrt.core.options import EIGHT_BITS
from onnxtrt.core.program import Part, Trial
from onnxtrt.errors import InputError
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.layer_precisions import held_in
from onnxtrt.pipeline.quantising.probing import refused_kinds
from onnxtrt.pipeline.recipe import Recipe, operated
from onnxtrt.pipeline.task import Choice, Task
from onnxtrt.quantisation.calibration import calibrate
from onnxtrt.quantisation.formats import FORMATS
from onnxtrt.quantisation.inspection import is_quantised
from onnxtrt.quantisation.layers import Layer, find_layers
from onnxtrt.quantisation.placement import Quantiser
from onnxtrt.quantisation.selection import most_that_pass, sensitivities
from onnxtrt.reference import open_reference
from onnxtrt.reference.fast import open_fast_reference
from onnxtrt.report.data import StageInfo
from onnxtrt.report.wording import counted
from onnxtrt.runtime.executor import Executor
from onnxtrt.surgery import contrib, speed, structure
from onnxtrt.surgery.random_numbers import pin_random_numbers
from onnxtrt.surgery.structure.batch_norm import fold_batch_norm
from onnxtrt.validate import Validator, score
from onnxtrt.validating.statistics import split, tolerance_for_engines

_SENSITIVITY_SECONDS, _SEARCH_SECONDS = 30, 60
_SENSITIVITY_CALLS = 8
MARGINS = 0.8, 0.4  # of the tolerance, for the graph: the engines tip other levels than it does, and must pass too
_PLAIN = (*structure.NORMALISE, *contrib.PASSES, fold_batch_norm)
# These merge and scale weights, which they cannot do once the weights are quantised.
_FOR_SPEED = tuple(step for step in speed.PASSES if step.accuracy != "approximate" and step not in speed.CONTESTED)


def settle_precision(job: Job, parts: Sequence[Part]) -> None:
    """If 8 bits are asked for: a quantised model needs nothing more, and any other needs data. Raises InputError."""
    requested = job.options.precision
    if requested not in EIGHT_BITS:
        return
    if any(is_quantised(part.network) for part in parts):
        job.note("The model is quantised already, so it keeps its own scales and types, with the rest in fp16.")
        job.options = dataclasses.replace(job.options, precision="fp16")
    elif not job.options.inputs or not any(split(part.trials)[0] for part in parts):
        raise InputError(
            f"{requested} needs real data: at least two different calls, to calibrate on and to check on, and better "
            "some dozens. Give them with --inputs (in Python: `inputs`), or convert in fp16."
        )


@contextlib.contextmanager
def quantised(task: Task, margin: float) -> Iterator[Task]:
    """The task to convert in place of this one. Inside the block, the job asks for fp16 if it asked for 8 bits."""
    job, options = task.job, task.job.options
    if options.precision not in EIGHT_BITS:
        yield task
        return
    with job.step("quantise"):
        result = task if is_quantised(task.part.network) else _quantise(task, options.precision, margin)
    job.options = dataclasses.replace(options, precision="fp16", tolerance=tolerance_for_engines(options.tolerance))
    try:
        yield result
    finally:
        job.options = options


def meets_tolerance(task: Task, executor: Executor) -> bool:
    """Whether the engines are close enough to the original on the calls that were held out, if that can be told."""
    validator = task.validator
    if validator.network is not task.part.network:  # their random numbers are not the reference's
        return True
    with task.job.step("validate"):
        stage = validator.check_quantised(executor.run_feed, "the engines", split(validator.known_trials)[1])
    return stage.passed or not stage.checked


def _quantise(task: Task, requested: str, margin: float) -> Task:
    job, form = task.job, FORMATS[requested]
    calibration = split(task.validator.known_trials)[0]
    network, choice = _prepared(task), Choice(requested, len(calibration))
    layers = find_layers(network)
    if not calibration:
        choice.reasons.update((layer.name, "its module got fewer than two different calls") for layer in layers)
        return _task_for(task, network, choice)
    choice.refused.update(refused_kinds(task, network, layers, form))
    choice.reasons.update((layer.name, choice.refused[layer.kind]) for layer in layers if layer.kind in choice.refused)
    choice.reasons.update(held_in(task, network, "fp32") | held_in(task, network, "fp16"))
    layers = [layer for layer in layers if layer.name not in choice.reasons]
    with job.step("calibrating"):
        feeds = [trial.feed for trial in calibration]
        found = calibrate(pin_random_numbers(network), layers, feeds, task.part.calls, form) if layers else {}
    unseen = [layer.name for layer in layers if 0 in (found[layer].source, found[layer].skip)]
    choice.reasons.update(dict.fromkeys(unseen, "its input was all zeros in every calibration call"))
    quantiser = Quantiser(network, form, found)
    layers = [layer for layer in layers if layer.name not in unseen]
    chosen = _within_tolerance(task, choice, quantiser, layers, margin) if layers else []
    return _task_for(task, quantiser(chosen), choice)


def _within_tolerance(
    task: Task, choice: Choice, quantiser: Quantiser, layers: Sequence[Layer], margin: float
) -> Sequence[Layer]:
    """The layers that stay quantised. They are ranked on the calibration calls, and judged on those held out."""
    job, (calibration, held_out) = task.job, split(task.validator.known_trials)

    @functools.cache
    def check(trials: tuple[Trial, ...], chosen: tuple[Layer, ...]) -> StageInfo:
        description = f"{counted(len(chosen), 'layer')} in {choice.precision}"
        with job.step(f"trying {description}"):
            run = open_reference(pin_random_numbers(quantiser(chosen)), task.part.calls).run
            return task.validator.check_quantised(run, f"the graph with {description}", trials)

    def error(trials: Sequence[Trial], chosen: Sequence[Layer]) -> float:
        rows = check(tuple(trials), tuple(chosen)).outputs
        return max((row.error if row.relative_l2 is None else row.relative_l2 for row in rows), default=0.0)

    def passes(chosen: Sequence[Layer]) -> bool:
        return score(check(tuple(held_out), tuple(chosen))) <= margin

    start = time.perf_counter()
    error(calibration[:1], layers[:1])
    runs = int(job.deadline(_SENSITIVITY_SECONDS).seconds / (time.perf_counter() - start))
    trials = calibration[: min(max(runs // len(layers), 1), _SENSITIVITY_CALLS)]
    harm = sensitivities(layers, functools.partial(error, trials), runs)
    ranked = sorted(layers, key=harm.__getitem__, reverse=True)
    chosen = most_that_pass(ranked, passes, job.deadline(_SEARCH_SECONDS))
    choice.sensitivities.update((layer.name, value) for layer, value in harm.items())
    choice.returned.extend(layer.name for layer in ranked if layer not in chosen)
    job.require([check(tuple(held_out), tuple(chosen))] if chosen else [])
    return chosen


def _prepared(task: Task) -> Network:
    """In fp32, with its weights folded and merged. The statistical check is too coarse to vouch for that step."""
    job, part = task.job, task.part
    start = Recipe(task.tensor_info(surgery.operate(part.network, []).network))
    for passes in ((*_PLAIN, *_FOR_SPEED), _PLAIN):
        recipe = operated(task, start, passes)[0]
        network = precision.lower(recipe.network, precision.Assignment("fp32"))
        run = open_fast_reference(pin_random_numbers(network), part.calls).run
        if (stage := task.validator.check("surgery", run, "the graph as prepared for quantisation")).passed:
            break
    job.report.rewrites += recipe.rewrites
    job.require([stage])
    return network


def _task_for(task: Task, network: Network, choice: Choice) -> Task:
    trials = [Trial(trial.label, trial.feed, given=trial.given) for trial in task.validator.known_trials]
    part, options = dataclasses.replace(task.part, network=network, trials=trials, source=None), task.job.options
    validator = Validator(part, tolerance_for_engines(options.tolerance), options.progress, "quantised graph")
    return Task(task.job, part, validator, choice)
