"""What the steps of one conversion share: the options, the builder, and the report so far."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from onnxtrt.build import Builder
from onnxtrt.core import true_fp32
from onnxtrt.core.cache import Cache
from onnxtrt.core.deadline import Deadline
from onnxtrt.core.garbage import older_objects_frozen
from onnxtrt.core.options import Options
from onnxtrt.core.program import Part
from onnxtrt.core.quiet import quiet
from onnxtrt.errors import AccuracyError, ConversionError, OnnxTrtError
from onnxtrt.reference.fast import references_on
from onnxtrt.report import Report, environment
from onnxtrt.report.data import StageInfo, merged_rewrites
from onnxtrt.runtime.devices import check_cuda_version, find_target, why_no_gpu
from onnxtrt.tensorrt_api import Fault, compiles_kernels_on_load, known_faults, library
from onnxtrt.validate import failure_message

_SEARCH_TIME = 2  # times that of the steps so far which a search repeats
_NOT_REPEATED = ("capture", "export", "search")
_turn = threading.RLock()


@contextlib.contextmanager
def open_job(name: str, options: Options, home: torch.device) -> Iterator[Job]:
    """Gives the report to any OnnxTrtError that leaves the block.

    Threads take turns, because tracing and hiding the libraries' chatter both change the state of the whole process.
    """
    with _turn, quiet(), older_objects_frozen():
        job = Job(name, options, home)
        try:
            with job.builder, job.background:
                yield job
        except OnnxTrtError as error:
            job.report.failure, error.report = str(error), job.report
            raise
        finally:
            job.report.environment["builds"] = str(job.builder.builds)


class Job:
    def __init__(self, name: str, options: Options, home: torch.device) -> None:
        self.options = options
        plugins = tuple(map(os.path.abspath, options.plugins))
        self.target = dataclasses.replace(
            find_target(home), settings=options.settings, plugins=plugins, timing_cache=options.timing_cache
        )
        self.report = Report(name, environment=environment.describe(self.target.flavour, self.target.gpu or None))
        if options.require_gpu and not self.has_gpu:
            self.report.failure = f"there is no GPU to check the engine on: {why_no_gpu()}"
            raise ConversionError(self.report.failure, self.report)
        check_cuda_version(self.target)
        self.report.notes += self.target.ignored_settings()
        timings = None if compiles_kernels_on_load(self.target.flavour) else options.timing_cache
        must_build = timings is not None and not timings.exists()  # a plan from the cache brings no timings
        self.cache = Cache.from_environment() if options.cache and not must_build else Cache()
        self.builder = Builder(self.target, self.cache)
        self.background = ThreadPoolExecutor(1)  # for work that releases the GIL. The job ends after it.
        self.is_prefetching = False  # engines that the cache is likely to have
        self._step = ""

    @property
    def has_gpu(self) -> bool:
        return self.target.device is not None

    @property
    def known_faults(self) -> Container[Fault]:
        """Of the TensorRT release and the card that are built for. A portable engine may run on any card."""
        target = self.target
        card = None if target.settings.portable else target.gpu or None
        return known_faults(target.flavour, library(target.flavour).version, card)

    def is_large_on_gpu(self, part: Part) -> bool:
        """Whether there is a GPU, and the part is large enough to gain by it during the conversion."""
        largest = max((sum(array.nbytes for array in trial.feed.values()) for trial in part.trials), default=0)
        return self.has_gpu and part.network.weight_bytes + largest >= true_fp32.LEAST_BYTES

    def start_workers_for(self, part: Part) -> None:
        if self.is_large_on_gpu(part):
            self.builder.start_all_workers()

    @contextlib.contextmanager
    def references_for(self, part: Part) -> Iterator[None]:
        if not self.is_large_on_gpu(part):
            yield
            return
        try:
            with references_on(f"cuda:{self.target.device}"):
                yield
        finally:
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Announce and time a step. One inside another, such as a build in a search, counts towards the outer."""
        if self._step:
            self.options.progress(f"{self._step}: {name}, after {self.builder.builds} builds")
            yield
            return
        self.options.progress(name)
        self._step, start = name, time.perf_counter()
        try:
            yield
        finally:
            self._step = ""
            self.report.seconds[name] = self.report.seconds.get(name, 0.0) + time.perf_counter() - start

    def deadline(self, least_seconds: float) -> Deadline:
        """For one search. A model that takes long to build and check gets longer."""
        spent = sum(seconds for step, seconds in self.report.seconds.items() if step not in _NOT_REPEATED)
        return Deadline(max(least_seconds, _SEARCH_TIME * spent))

    @contextlib.contextmanager
    def own_report(self) -> Iterator[Report]:
        """What is reported in this block is gathered apart, and then added to the rest."""
        whole = self.report
        self.report = own = Report(whole.model, seconds=whole.seconds, environment=whole.environment)
        try:
            yield own
        finally:
            self.report = whole
            self.add(own)

    def add(self, part: Report) -> None:
        """The error profile is that of the first part that has one, or of the part that failed."""
        whole = self.report
        profile = part.error_profile if not (part.passed and whole.error_profile) else whole.error_profile
        for name, entries in vars(part).items():
            if isinstance(entries, list):
                setattr(whole, name, [*getattr(whole, name), *entries])
        whole.rewrites, whole.notes = merged_rewrites(whole.rewrites), list(dict.fromkeys(whole.notes))
        whole.error_profile = profile

    def require(self, stages: Sequence[StageInfo]) -> None:
        """Add checks to the report, and raise if one failed."""
        self.report.stages += stages
        for stage in stages:
            if stage.checked and not stage.passed:
                unmended = (stage.name, stage.part, "")
                found = [each for each in self.report.divergences if (each.stage, each.part, each.remedy) == unmended]
                raise AccuracyError(failure_message(stage, found[-1] if found else None))

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)
