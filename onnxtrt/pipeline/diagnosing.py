"""Finding where a failed attempt goes wrong, and keeping what was found for the report."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxtrt import precision
from onnxtrt.core.deadline import Deadline
from onnxtrt.core.network import Feed, Network, cast_feed
from onnxtrt.pipeline import candidates
from onnxtrt.pipeline.checking import Attempt
from onnxtrt.pipeline.task import Task
from onnxtrt.report.data import Divergence, TensorError
from onnxtrt.surgery.random_numbers import pin_random_numbers
from onnxtrt.validating.locating.bisection import Located, error_profile, locate
from onnxtrt.validating.locating.reproducer import save_reproducer

_LOCATING_SECONDS = 180
_SMALL_BYTES = 2**23  # of weights and sample, below which the plot of errors costs next to nothing


class Diagnosis:
    """Locates the fault of an attempt when it is first asked for, which can take dozens of builds.

    `divergences` has each fault that was located, in order, with the remedy that was applied to it.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._latest: tuple[Attempt, Located | None] | None = None
        self.divergences: list[Divergence] = []

    @functools.cached_property
    def _deadline(self) -> Deadline:
        """One for all faults, counted from the first."""
        return self._task.job.deadline(_LOCATING_SECONDS)

    def fault_of(self, attempt: Attempt) -> Located | None:
        if self._latest is None or self._latest[0] is not attempt:
            self._latest = attempt, self._locate(attempt)
        return self._latest[1]

    def note_remedy(self, attempt: Attempt, remedy: str) -> None:
        if self.fault_of(attempt) is not None:
            self.divergences[-1].remedy = remedy

    def error_profile(self, attempt: Attempt) -> list[TensorError]:
        """The error through the network: as measured in locating a fault, or else with simulated rounding."""
        if attempt.failed and (located := self.fault_of(attempt)):
            return located.profile
        task, network = self._task, attempt.recipe.network
        size = network.weight_bytes + sum(array.nbytes for feed in task.validator.feeds[:1] for array in feed.values())
        is_wanted = task.job.options.error_plot or size < _SMALL_BYTES
        if attempt.build is None or attempt.recipe.assignment is None or not is_wanted:
            return []
        with task.job.step("validate"):
            rounded = precision.simulate(pin_random_numbers(attempt.build.partition.network))
            return error_profile(pin_random_numbers(network), rounded, task.feeds_for(network)[0], task.part.calls)

    def _locate(self, attempt: Attempt) -> Located | None:
        task, stage = self._task, attempt.failed
        if stage is None or stage.verdict == "unstable":
            return None
        if attempt.build is None:
            reference, candidate = task.part.network, attempt.recipe.network
        else:
            reference, candidate = attempt.recipe.network, attempt.build.partition.network

        def run(piece: Network) -> Callable[[Feed], Feed]:
            with task.job.step(f"locating the fault, in {len(piece.nodes)} of {len(candidate.nodes)} nodes"):
                if stage.name == "engine":
                    return candidates.piece_on_gpu(task, piece, attempt.recipe.outside)
                return candidates.piece_on_cpu(task, piece, rounded=attempt.build is not None)

        feed = cast_feed(reference, task.validator.worst_feed(stage))
        tolerances = {row.output: row.tolerance for row in stage.outputs}
        output = next((row.output for row in stage.outputs if not row.passed), None)
        pinned = pin_random_numbers(reference), pin_random_numbers(candidate)
        with task.job.step("search"):
            located = locate(*pinned, run, feed, tolerances, task.part.calls, output=output, deadline=self._deadline)
        if self._deadline.has_passed:
            task.job.note(f"The search for faulty nodes stopped after {self._deadline.seconds:.0f} s.")
        if located is not None:
            self.divergences.append(Divergence(stage.name, located.first, task.part.name))
            if task.job.options.reproducer is not None and len(self.divergences) == 1:
                save_reproducer(task.job.options.reproducer, located)
        return located
