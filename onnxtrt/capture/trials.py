"""The calls that a graph is validated on, with eager PyTorch's results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxtrt import samples
from onnxtrt.capture.arguments import private
from onnxtrt.capture.cost import capacity_of
from onnxtrt.capture.eager.sandbox import EagerRun, Sandbox
from onnxtrt.capture.source import NeedsHost, first_line, place_of_error, place_of_forward, place_of_node
from onnxtrt.capture.tracing.trace import Subject, Trace
from onnxtrt.core.network import Feed
from onnxtrt.core.program import Trial
from onnxtrt.core.signature import Shape, ShapeRange, Signature, TensorSpec
from onnxtrt.core.tensors import as_tensors, dtype_name, to_numpy
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.runtime.calling.layout import Tensors, collect
from onnxtrt.runtime.calling.mismatch import LayoutMismatch
from onnxtrt.samples.choosing import NEW_NANS, Chooser, Refused, label_for

_PROBES = 4


def as_feed(tensors: Tensors) -> Feed:
    return {name: to_numpy(tensor) for name, tensor in private(tensors).items()}


def plain_signature(sample: Tensors, ranges: Mapping[str, ShapeRange]) -> Signature:
    """The sample's types with these ranges, and no tie between any two sizes."""
    specs = (TensorSpec(k, dtype_name(v.dtype), *ranges[k], (None,) * v.dim()) for k, v in sample.items())
    return Signature(tuple(specs))


def feeds_at(sample: Tensors, shapes: Mapping[str, Shape]) -> Iterator[Tensors]:
    """Inputs like the sample's but with other values and these shapes, the most demanding first."""
    ranges = {}
    for name, tensor in sample.items():
        low, high = (tuple(map(pick, tensor.shape, shapes[name])) for pick in (min, max))
        ranges[name] = low, shapes[name], high
    for variation in samples.variations(plain_signature(sample, ranges), as_feed(sample))[:2]:
        for feed in variation.feeds:
            if any(array.shape != shapes[name] for name, array in feed.items()):
                break
            yield as_tensors(feed)
    if all(tensor.shape == shapes[name] for name, tensor in sample.items()):
        yield sample


def outputs_of(run: EagerRun, after: Sandbox, subject: Subject, made: Trace) -> Tensors:
    """A run's results as the graph's outputs. Raises InputError if they have another structure."""
    convention = made.convention
    found = {output: run.inputs[name] for name, output in convention.written.items()}
    found |= {made.next_state[name]: value for name, value in subject.state_in(after).items()}
    for name, layout in convention.replaced.items():
        collect(layout, run.arguments[name], name, found)
    collect(convention.result, run.result, "result", found)
    return {name: found[name] for name in made.output_names}


def failure(error: Exception, what: str) -> InputError:
    place = place_of_error(error).text
    return InputError(
        f"the model itself fails on {what}, in PyTorch on the CPU ({first_line(error)}){place and f' at {place}'}. "
        "Give arguments that it accepts."
    )


def refusal(error: Exception) -> Refused:
    return Refused(f"the model fails in PyTorch ({first_line(error)})")


class TrialMaker:
    """Makes the calls one after another from the initial state, as a user would, so that missed state shows."""

    def __init__(self, start: Sandbox, subject: Subject, made: Trace, is_random: bool) -> None:
        self.trials: list[Trial] = []
        self.chooser = Chooser(self._attempt)
        self._start, self._subject, self._made = start, subject, made
        self._has_memory, self._is_random = subject.first.has_memory, is_random
        self._sandbox = start
        self._state = subject.initial_state()

    def add(self, label: str, tensors: Tensors, given: bool) -> None:
        try:
            step = self._call(tensors)
        except Exception as error:
            raise failure(error, label) from error
        self.keep(label, tensors, *step, given)

    def offer(self, label: str, tensors: Tensors) -> None:
        """Add a call, if the model accepts it in its present state."""
        self.chooser.add(samples.Variation.of(label, [as_feed(tensors)]))

    def vary(self, signature: Signature, sample: Tensors, probes: Sequence[Tensors], sides: Sequence[Tensors]) -> None:
        """Add made-up calls. `probes` have sizes that a guard excludes, and `sides` take each side of a branch."""
        feed = as_feed(sample)
        capacity = capacity_of(
            self._sandbox if self._sandbox.is_on_gpu else self._start, self._subject.parameters, feed
        )
        for variation in (*capacity.variations(signature), *samples.paddings(feed)):
            self.chooser.add(variation)
        untried: dict[str, Tensors] = {}
        for tensors in (*sides, *probes):
            shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            if not any(all(trial.feed[name].shape == shapes[name] for name in shapes) for trial in self.trials):
                untried.setdefault(label_for(shapes), tensors)
        for label in list(untried)[: _PROBES + len(sides)]:
            self.offer(label, untried.pop(label))
        if untried:
            self.chooser.note(f"Only the traced program was checked on these special sizes: {'; '.join(untried)}.")

    def attempt(self, label: str, feed: Feed) -> Trial:
        """Add a made-up call after capture has ended. Raises Refused."""
        try:
            return self._attempt(label, feed)
        except NeedsHost as problem:
            raise ConversionError(f"on the {label}, {problem.reason}. Pass such a call in `inputs`.") from problem

    def _attempt(self, label: str, feed: Feed) -> Trial:
        tensors = as_tensors({name: array for name, array in feed.items() if name not in self._state})
        try:
            step = self._call(tensors)
        except Exception as error:
            raise refusal(error) from error
        if not self.keep(label, tensors, *step, given=False):
            raise Refused(NEW_NANS)
        return self.trials[-1]

    def _call(self, tensors: Tensors) -> tuple[EagerRun, Sandbox]:
        parameters = self._subject.parameters
        sandbox = self._sandbox.fork() if self._has_memory else self._sandbox
        if not self._has_memory or self._subject.state:
            return sandbox.run(parameters, tensors), sandbox
        # The graph starts every call afresh, so it also serves sizes that a tensor cached by the model rules out.
        fresh = self._start.fork()
        if (run := sandbox.attempt(parameters, tensors)) is None:
            return fresh.run(parameters, tensors), self._sandbox
        return run, sandbox

    def keep(self, label: str, tensors: Tensors, run: EagerRun, after: Sandbox, given: bool) -> bool:
        """Add a call that has been made. False if it is made up and its result is not meaningful."""
        expected = as_feed(self._outputs(tensors, run, after))
        if self.trials and not given and not samples.is_meaningful(expected, self.trials[0].expected or {}):
            return False
        self.trials.append(Trial(label, as_feed(tensors | self._state), expected, given))
        self._sandbox, self._state = after, self._subject.state_in(after)
        return True

    def _outputs(self, tensors: Tensors, run: EagerRun, after: Sandbox) -> Tensors:
        subject = self._subject
        if self.trials and self._has_memory and not subject.state and not self._is_random:
            alone = self._start.fork().attempt(subject.parameters, tensors)
            if alone and not alone.agrees_with(run):
                raise self._needs_host("the result depends on the sizes in earlier calls", tensors)
        if not run.written <= subject.first.written:
            raise self._needs_host("the model writes to an argument in some calls only", tensors)
        try:
            outputs = outputs_of(run, after, subject, self._made)
        except InputError as error:
            difference = str(error).rstrip(".")
            if isinstance(error, LayoutMismatch):
                difference = f"'{error.path}' is {error.found}, but tracing gives {error.expected}"
            raise self._needs_host(f"tracing changes the result: {difference}", tensors) from None
        self._check_ranks(tensors, outputs)
        return outputs

    def _check_ranks(self, tensors: Tensors, outputs: Tensors) -> None:
        """`squeeze` drops a dimension that the data sizes when it is 1, and that leaves no guard."""
        graph = self._made.program.graph
        traced: Any = graph.output_node().args[0]
        for (name, value), node in zip(outputs.items(), traced, strict=True):
            if value.dim() != node.meta["val"].dim():
                squeezes = [item for item in graph.nodes if "squeeze" in item.name and "unsqueeze" not in item.name]
                place = place_of_node(squeezes[-1] if squeezes else node)
                raise NeedsHost(
                    f"the number of dimensions of '{name}' depends on the data",
                    place if place.text else place_of_forward(self._start.model),
                    "Tell `squeeze` which fixed dimensions to drop.",
                    [tensors],
                )

    def _needs_host(self, reason: str, tensors: Tensors) -> NeedsHost:
        way_out = "Move the computation into submodules that only take and return tensors."
        return NeedsHost(reason, place_of_forward(self._start.model), way_out, [tensors])
