"""Finding the largest modules of a job that can be graphs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onnxtrt.accelerating.ranges import seen_ranges, wide_ranges
from onnxtrt.accelerating.recording import Form, Recorder
from onnxtrt.accelerating.standin import modules_of
from onnxtrt.accelerating.wiring import ConvertedModule
from onnxtrt.capture.checks import check_training_mode, key_order_matters
from onnxtrt.capture.eager.encoders import keep_padding_zero
from onnxtrt.capture.eager.modes import WeightWritten
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.graph import Captured, CaptureRequest, capture_graph
from onnxtrt.capture.hosting.unread import Unread, find_unread, hidden
from onnxtrt.capture.keywords import with_inert_keywords
from onnxtrt.capture.source import NeedsHost, Place, place_of_forward
from onnxtrt.core.program import Part
from onnxtrt.errors import InputError
from onnxtrt.generation.sizes import Sizes
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.parts import export_graph, sandbox_for


@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    """`switches` names the parts of each module, `sizes` has those of each decoder, and `left` what stays Python."""

    switches: dict[str, ConvertedModule] = dataclasses.field(default_factory=dict)
    sizes: dict[str, Sizes] = dataclasses.field(default_factory=dict)
    left: dict[str, NeedsHost] = dataclasses.field(default_factory=dict)


def survey(job: Job, subject: Any, run: Callable[[Any], Any]) -> tuple[Survey, list[Part], Recorder]:
    """Runs the job again for as long as a module turns out to need Python, to see what its submodules get.

    The subject's modules are put in the mode, training or not, in which the job leaves them.
    """
    modules, found, parts, known = modules_of(subject), Survey(), list[Part](), -1
    while known < (known := len(found.left)):
        with job.step("record"):
            recorder = Recorder(subject, run, found.left)
        for name, module in modules.items():
            module.training = recorder.modules[name].training
        for name, reason in recorder.problems.items():
            if name not in found.switches:
                found.left[name] = NeedsHost(reason, place_of_forward(modules[name]), "")
        for name, forms in recorder.forms.items():
            if forms and name not in found.switches and name not in found.left:
                with _left_if_it_fails(found, name):
                    graphs, unread = _graphs(job, name, modules[name], forms)
                    parts += [export_graph(job, graph) for graph in graphs]
                    found.switches[name] = ConvertedModule([graph.name for graph in graphs], unread)
    for name, recording in recorder.generations.items():
        from onnxtrt.generation.converting import decoder_parts

        if recording.was_used:
            with _left_if_it_fails(found, name):
                found.sizes[name], more = decoder_parts(job, modules[name], name, recording)
                parts += more
    return found, parts, recorder


@contextlib.contextmanager
def _left_if_it_fails(found: Survey, name: str) -> Iterator[None]:
    try:
        yield
    except NeedsHost as problem:  # its traceback and probes hold copies of the model
        found.left[name] = NeedsHost(problem.reason, problem.place, "")


def _graphs(job: Job, name: str, module: torch.nn.Module, forms: Sequence[Form]) -> tuple[list[Captured], Unread]:
    graphs: list[Captured] = []
    with job.step("capture"), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        try:
            whole = sandbox_for(job, module)
            with hidden(whole.model, unread := find_unread(whole, [form.calls[0] for form in forms])):
                start = whole.fork()
            keep_padding_zero(start.model)
            for form in sorted(forms, key=lambda form: (-len(form.shapes[0]), -len(form.shapes))):
                if not any(_serves(graph, form) for graph in graphs):
                    graphs.append(_graph(f"{name} (form {len(graphs) + 1})" if graphs else name, start, form))
        except WeightWritten:
            raise NeedsHost("it writes to its weights", place_of_forward(module), "") from None
    return graphs, unread


def _graph(name: str, start: Sandbox, form: Form) -> Captured:
    parameters, calls = form.calls[0].parameters, [call.tensors for call in form.calls]
    check_training_mode(start, parameters, calls[0])
    parameters = dataclasses.replace(parameters, ordered=key_order_matters(start, parameters, calls[0]))
    request = CaptureRequest(name, start, parameters, calls, len(calls), wide_ranges(form, start))
    try:
        try:
            graph = capture_graph(request)
        except NeedsHost as problem:
            if not problem.probes or request.ranges == seen_ranges(form):  # no branch on a size, or none to avoid
                raise
            graph = capture_graph(dataclasses.replace(request, ranges=seen_ranges(form)))
    except InputError as error:
        raise NeedsHost(str(error).partition(". ")[0], Place(), "") from error
    if graph.first.generators_used:  # an engine would draw other numbers than the seed promises
        raise NeedsHost("it draws random numbers", place_of_forward(start.model), "")
    return with_inert_keywords(graph, start, calls[0])


def _serves(graph: Captured, form: Form) -> bool:
    """As when two forms differ only in a keyword that changes nothing."""
    with contextlib.suppress(InputError):
        args, kwargs = form.calls[0].arguments()
        bound = graph.convention.bind(args, kwargs)
        shapes = {name: tuple(tensor.shape) for name, tensor in bound.items()}
        same_types = all(x.dtype == graph.first.inputs[name].dtype for name, x in bound.items())
        return same_types and not any(graph.signature.problem(shapes | each) for each in form.shapes)
    return False
