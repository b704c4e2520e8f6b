"""Checking the parts together, with the Python that stays between them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxtrt import validate
from onnxtrt.accuracy.limits import TOLERANCES
from onnxtrt.accuracy.reordering import shared_rows
from onnxtrt.network import Feed
from onnxtrt.partition import ONNXRUNTIME, Segment
from onnxtrt.pipeline.candidates import simulated
from onnxtrt.pipeline.job import Job
from onnxtrt.program import Host, Part
from onnxtrt.report.data import StageInfo
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import PartRunner

Rows = Sequence[tuple[str, Feed, Feed]]


def prove_host(job: Job, host: Host, parts: Sequence[Part], runners: Sequence[PartRunner]) -> None:
    """Leaves the host attached to the runners, and all of them in their initial state."""
    with job.step("validate"):
        imitate = not job.has_gpu and job.options.precision is not None
        stage, rows = _replay(job, host, list(map(_rounded, runners)) if imitate else runners)
        if stage.checked and not stage.passed:
            exact, _ = _replay(job, host, list(map(_unrounded, parts, runners)))
            stage = _explained(job, stage, rows, exact) if exact.passed else stage
    host.attach({runner.part.name: runner for runner in runners})
    for runner in runners:
        runner.reset_state()
    job.require([stage])


def _replay(job: Job, host: Host, runners: Sequence[PartRunner]) -> tuple[StageInfo, Rows]:
    host.attach({runner.part.name: runner for runner in runners})
    rows = host.replay()
    return validate.compare_results("host", rows, job.options.tolerance, job.options.precision), rows


def _rounded(runner: PartRunner) -> PartRunner:
    return _on_cpu(runner, simulated(runner.part.segments))


def _unrounded(part: Part, runner: PartRunner) -> PartRunner:
    """The part as it was exported, in ONNX Runtime."""
    return _on_cpu(runner, [Segment(ONNXRUNTIME, part.network)])


def _on_cpu(runner: PartRunner, segments: Sequence[Segment]) -> PartRunner:
    return PartRunner(runner.part, Executor(segments, runner.part.calls, runner.part.outputs), torch.device("cpu"))


def _explained(job: Job, stage: StageInfo, rows: Rows, exact: StageInfo) -> StageInfo:
    """Each engine is right and so is the Python, so it is the Python that magnifies the engines' rounding.

    That passes only where it does so by ranking near-equal scores, as a detector does.
    """
    tolerance = TOLERANCES[job.options.precision or "fp32"]
    differing = [
        row
        for row in rows
        if not validate.compare_results("host", [row], job.options.tolerance, job.options.precision).passed
    ]
    shares = [shared_rows(got, want, tolerance) for _, got, want in differing]
    if None in shares:
        stage.verdict = "sensitive"
        return stage
    exact.candidate = "converted model, with its parts' exported graphs in place of their engines"
    job.note(
        "With the engines, near-equal scores are ranked differently, so results come in another order and marginal "
        f"ones differ: at least {min(filter(None, shares)):.0%} of the rows of each output are PyTorch's."
    )
    return exact
