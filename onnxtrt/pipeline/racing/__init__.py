"""Handing the layers for which TensorRT's kernels are slow on this card to faster ones.

The one engine is built and checked in any case, and stays the model's bare plan. The engines around the other kernels
serve in its place only if they pass the same check, and the whole model is then faster.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch

from onnxtrt.core.network import Network, is_random, take_ownership
from onnxtrt.core.segments import TENSORRT, Segment
from onnxtrt.core.tensors import as_tensors
from onnxtrt.errors import ConversionError, GpuError
from onnxtrt.kernels.registry import OWN_DOMAIN
from onnxtrt.partition import Partition
from onnxtrt.pipeline.checking import REPEATS
from onnxtrt.pipeline.engines import with_plan
from onnxtrt.pipeline.racing.heats import Heats
from onnxtrt.pipeline.racing.seams import Seams
from onnxtrt.pipeline.task import Task
from onnxtrt.quantisation.inspection import is_quantised
from onnxtrt.report.data import KernelInfo
from onnxtrt.report.wording import counted
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.runtime.stopwatch import least_seconds
from onnxtrt.surgery.hot_layers import Win, handed_over

_CLEAR_WIN = 0.98  # of the one engine's time
_AS_PROMISED = 0.75  # of the time that the layers save alone


def can_race(task: Task) -> bool:
    """Only a GPU can tell. A saved model that is loaded on another one is built again, and races then."""
    return task.job.is_large_on_gpu(task.part)


class Race:
    """The step for one part. `time_layers` and `start` are optional, and let it run while the one engine is built.

    `known` are the wins of the same graph with other weights, which spare the heats.
    """

    def __init__(self, task: Task, known: Sequence[Win] | None = None) -> None:
        self._task, self._known, self._heats = task, known, Heats(task.job)
        self._raced: Network | None = None
        self.wins: Sequence[Win] = ()
        self._segments: Sequence[Segment] = ()

    def time_layers(self, partition: Partition) -> None:
        """For a partition that has the layers of the one that will pass. No engine is built around them yet."""
        if partition.is_whole and self._applies_to(partition.network):
            with self._optional():
                self._heats.wins_in(self._task.tensor_info(partition.network))

    def start(self, partition: Partition) -> None:
        """For a partition that is likely to be the one that passes."""
        if partition.is_whole:
            self._prepare(partition.network)

    def finish(self, built: BuiltPart, executor: Executor) -> tuple[BuiltPart, Executor]:
        """The part and its executor as they are to serve. The report must have the part's checks."""
        if not built.is_one_engine:
            return built, executor
        self._prepare(built.network)
        if self.wins:
            with self._optional():
                return self._confirmed(built, executor)
        return built, executor

    @property
    def _layers(self) -> str:
        return counted(sum(len(win.layers) for win in self.wins), "layer")

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        """After a failure in this block, the one engine serves."""
        job = self._task.job
        with job.step("kernels"):
            try:
                yield
            except GpuError:
                raise
            except (ConversionError, torch.OutOfMemoryError) as error:
                outcome = f"are faster for {self._layers}, but are not used" if self.wins else "could not be tried"
                job.note(f"Other kernels {outcome}: {str(error).rstrip('.')}.")
                self.wins = ()

    def _applies_to(self, network: Network) -> bool:
        task = self._task
        is_allowed = can_race(task) and task.job.options.may_fall_back and not task.part.signature.is_dynamic
        return is_allowed and not any(map(is_random, network.nodes)) and not is_quantised(network)

    def _prepare(self, network: Network) -> None:
        task = self._task
        if network is self._raced or not self._applies_to(network):
            return
        self._raced, self.wins = network, ()
        with self._optional():
            self.wins = self._heats.wins_in(task.tensor_info(network)) if self._known is None else self._known
            self._segments = _started(task, network, self.wins) if self.wins else ()

    def _confirmed(self, built: BuiltPart, alone: Executor) -> tuple[BuiltPart, Executor]:
        """Raises ConversionError."""
        task, job = self._task, self._task.job
        best = _timed(task, built, alone, self.wins, self._segments)
        fewer = _main_wins(self.wins)
        if len(fewer) < len(self.wins) and best.saving < _AS_PROMISED * 1e3 * _saving(fewer):
            other = _timed(task, built, alone, fewer, _started(task, built.network, fewer))
            best = max(best, other, key=lambda entry: entry.saving)
        self.wins, times = best.wins, f"a call takes {best.after:.3f} ms with them and {best.before:.3f} ms without"
        if best.after > _CLEAR_WIN * best.before:
            raise ConversionError(times)
        precision, description = job.options.precision, f"{job.target.platform['tensorrt']} with other kernels"
        stage = task.validator.check(
            "engine", best.executor.run_feed, description, precision=precision, repeats=REPEATS
        )
        if not stage.passed:
            raise ConversionError("the model does not pass its check with them")
        job.report.stages.append(stage)
        job.report.kernels += [_describe(task, win) for win in self.wins]
        names = " and ".join(dict.fromkeys(win.choice for win in self.wins))
        job.note(f"Other kernels than TensorRT's compute {self._layers} ({names}): {times}. A bare plan has none.")
        plan = built.bare_plan or built.segments[0].plan
        return dataclasses.replace(built, segments=best.segments, bare_plan=plan), best.executor


@dataclasses.dataclass(frozen=True)
class _Entry:
    """The whole model with these `wins`, and the milliseconds of a call without and with them."""

    wins: Sequence[Win]
    segments: Sequence[Segment]
    executor: Executor
    before: float
    after: float

    @property
    def saving(self) -> float:
        return self.before - self.after


def _timed(task: Task, built: BuiltPart, alone: Executor, wins: Sequence[Win], started: Sequence[Segment]) -> _Entry:
    job = task.job
    try:
        segments = [with_plan(job, segment) for segment in started]
    except ConversionError:
        job.builder.abandon()
        raise
    take_ownership(segment.network for segment in segments)
    executor = Executor(segments, built.calls, built.outputs, job.target, job.cache)
    return _Entry(wins, segments, executor, *_milliseconds(task, [alone, executor]))


def _saving(wins: Iterable[Win]) -> float:
    return sum(len(win.layers) * win.saving for win in wins)


def _main_wins(wins: Sequence[Win]) -> list[Win]:
    """Those of the operator that saves the most. What the others save alone can be lost at their cuts."""
    groups = ([other for other in wins if other.operator == win.operator] for win in wins)
    return max(groups, key=_saving)


def _started(task: Task, network: Network, wins: Sequence[Win]) -> list[Segment]:
    segments = _segments(task, network, wins)
    task.job.builder.start_all([segment for segment in segments if segment.backend == TENSORRT])
    return segments


def _segments(task: Task, network: Network, wins: Sequence[Win]) -> list[Segment]:
    changed = handed_over(network, {layer.result: win.choice for win in wins for layer in win.layers})
    layers = [layer for win in wins for layer in win.layers]
    own = {node.output[0]: node.name for node in changed.nodes if node.domain == OWN_DOMAIN}
    views = {name: own[layer.result] for layer in layers if layer.result in own for name in layer.views}
    partition = Partition(task.tensor_info(changed), dict.fromkeys([*views, *own.values()], ""))
    partition.schedule.join(views)  # else a view would be made as early as it can, and then copied
    seams = Seams(network, task.tensor_info(network).usual_shapes(measure=False), layers)
    ends = {*changed.input_names, *changed.output_names}
    return [seams.fitted(partition.candidates(*group)[0], ends) for group in partition.groups]


def _milliseconds(task: Task, executors: Sequence[Executor]) -> list[float]:
    device = executors[0].device
    values = {name: tensor.to(device) for name, tensor in as_tensors(task.validator.feeds[0]).items()}
    with torch.cuda.device(device):
        calls = [functools.partial(executor, values) for executor in executors]
        for call in calls:
            call()
        return [1e3 * seconds for seconds in least_seconds(calls)]


def _describe(task: Task, win: Win) -> KernelInfo:
    form, modules = win.layers[0].form, [layer.origin.module for layer in win.layers]
    shapes = [list(shape) for shape in form.shapes]
    return KernelInfo(
        task.part.name, form.operator, shapes, modules, win.choice, 1e6 * win.seconds, 1e6 * win.tensorrt_seconds
    )
