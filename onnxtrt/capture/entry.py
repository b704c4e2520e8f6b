"""A user's model -> one graph, or a host around several."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxtrt import samples
from onnxtrt.capture.arguments import as_arguments, describe_call, private, tensors_in
from onnxtrt.capture.checks import check_interpreter, check_training_mode, key_order_matters
from onnxtrt.capture.eager.encoders import keep_padding_zero
from onnxtrt.capture.eager.modes import WeightWritten
from onnxtrt.capture.eager.outside import generator_states
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.eager.timing import plain_calls
from onnxtrt.capture.formats.exported import ExportedModule
from onnxtrt.capture.formats.method import MethodModule, owner_of
from onnxtrt.capture.graph import Captured, CaptureRequest, capture_graph
from onnxtrt.capture.hosting.host import PythonHost
from onnxtrt.capture.hosting.parts import split
from onnxtrt.capture.keywords import with_inert_keywords
from onnxtrt.capture.shapes.ties import extended
from onnxtrt.capture.source import NeedsHost, place_of_forward
from onnxtrt.capture.trials import plain_signature
from onnxtrt.core.program import Host, Timer
from onnxtrt.core.quiet import quiet
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tensors import dtype_name
from onnxtrt.core.wildcards import expanded
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.fx.modules import compiled_from
from onnxtrt.runtime.calling.layout import Tensors, leaves
from onnxtrt.runtime.calling.python import Parameters
from onnxtrt.runtime.devices import find_target

Shapes = Mapping[str, Sequence[Sequence[int]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Capture:
    """Without a host there is exactly one graph. `eager_seconds` is the time that the model itself ran for."""

    graphs: list[Captured]
    host: Host | None = None
    eager_seconds: float = 0.0
    timer: Timer | None = None


def capture(
    model: Any,
    sample: Any,
    kwargs: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    inputs: Sequence[Any] = (),
) -> Capture:
    """The arguments are `convert`'s. The model, the inputs and the random generators are left as they are."""
    if sample is None and isinstance(model, torch.export.ExportedProgram) and model.example_inputs:
        sample, kwargs = model.example_inputs[0], {**model.example_inputs[1], **(kwargs or {})}
    module = as_module(model)
    if sample is None:
        raise InputError("a PyTorch model needs a sample: a tensor, a tuple of arguments or a mapping of keywords.")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError("kwargs must be a mapping: {argument name: value}.")
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), quiet():
        try:
            return _capture(module, sample, kwargs, shapes, inputs, share_weights=True)
        except WeightWritten:
            return _capture(module, sample, kwargs, shapes, inputs, share_weights=False)


def model_device(model: Any, sample: Any) -> torch.device:
    """The first GPU that holds a weight or a part of the sample, or else the CPU."""
    model = model if owner_of(model) is None else owner_of(model)
    if isinstance(model, torch.export.ExportedProgram):
        held: Any = [*model.state_dict.values(), *model.constants.values()]
    else:
        held = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, torch.nn.Module) else ()
    tensors = (item for item in itertools.chain(held, tensors_in(sample).values()) if isinstance(item, torch.Tensor))
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        return ExportedModule(model)
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return as_module(model.module)
    if isinstance(model, torch.nn.Module):
        inner = compiled_from(model)
        return model if inner is None else as_module(inner)
    if owner_of(model) is not None:
        return MethodModule(model)
    if isinstance(model, Mapping):
        raise InputError("the model is a state dict. Load it into its model and give that.")
    raise InputError(
        f"the model is a {type(model).__name__}. Give a torch.nn.Module or a method of one, an ExportedProgram or an "
        "ONNX model. For an object that holds modules, use onnxtrt.accelerate."
    )


def _capture(
    model: torch.nn.Module,
    sample: Any,
    kwargs: Mapping[str, Any] | None,
    shapes: Shapes | None,
    inputs: Sequence[Any],
    share_weights: bool,
) -> Capture:
    device = model_device(model, (sample, kwargs))
    gpu = find_target(device).device
    start = Sandbox(model, share_weights, gpu=None if gpu is None else torch.device("cuda", gpu))
    keep_padding_zero(start.model)
    parameters, tensors = describe_call(start.model, as_arguments(sample), kwargs)
    if not tensors:
        raise InputError("the sample holds no tensor. Give the tensors that the model is called with.")
    shapes = expanded(shapes or {}, tensors)
    ranges = extended(start, parameters, tensors, _ranges(parameters, tensors, shapes), shapes)
    calls = [tensors, *(_further_call(parameters, tensors, ranges, call, number) for number, call in enumerate(inputs))]
    check_training_mode(start, parameters, tensors)
    if isinstance(model, torch.jit.ScriptModule):
        check_interpreter(model, device, start, parameters, tensors)
    parameters = dataclasses.replace(parameters, ordered=key_order_matters(start, parameters, tensors))
    request = CaptureRequest("", start, parameters, calls, len(calls), ranges)
    whole = None

    def timer(is_pure: bool, changes_outside: bool) -> Timer | None:
        """What a call changes outside the model can be undone only under a mode that would slow it down."""
        if start.gpu is None or changes_outside or generator_states(start.model):
            return None
        placed = model if model_device(model, ()) == start.gpu else None
        return functools.partial(plain_calls, start, placed, parameters, tensors, is_pure)

    def alone(graph: Captured) -> Capture:
        graph = with_inert_keywords(graph, start, tensors)
        return Capture([graph], None, start.stopwatch.seconds, timer(graph.first.is_pure, bool(graph.first.outside)))

    try:
        graph = capture_graph(request)
        whole = graph if _accepts(graph, sample) else None
        if graph.convention.parameters.distinct and not (whole and graph.convention.written):
            reason = "Python code depends on whether two arguments are the same tensor"
            raise NeedsHost(reason, place_of_forward(start.model), "Give a sample of separate tensors.")
        return alone(graph)
    except NeedsHost as problem:
        parts, replays, changed = split(request, problem.probes)
        if parts:
            host = PythonHost(model, device, parameters, problem, replays, changed)
            return Capture(parts, host, start.stopwatch.seconds, timer(False, bool(changed.contents or changed.values)))
        if whole:  # which refuses a call with one tensor twice
            return alone(whole)
        place = problem.place.text and f" at {problem.place.text.rstrip(':')}"
        raise ConversionError(
            f"{problem.reason}{place}. That has to stay in Python, and there is no submodule under it to convert. "
            + problem.way_out
        ) from problem.__cause__


def _accepts(graph: Captured, sample: Any) -> bool:
    try:
        graph.convention.bind(*as_arguments(sample))
    except InputError:
        return False
    return True


def _ranges(parameters: Parameters, tensors: Tensors, shapes: Shapes | None) -> dict[str, ShapeRange]:
    """Users give the shapes of complex tensors, and the graph has pairs of real numbers."""
    found = (leaf for layout in parameters.arguments.values() for leaf in leaves(layout))
    pairs = {leaf.name: (2,) if leaf.kind == "complex" else () for leaf in found}
    given = {name: tensor.shape[: tensor.dim() - len(pairs[name])] for name, tensor in tensors.items()}
    return {
        name: (low + pairs[name], opt + pairs[name], high + pairs[name])
        for name, (low, opt, high) in samples.shape_ranges(shapes, given).items()
    }


def _further_call(
    parameters: Parameters, sample: Tensors, ranges: Mapping[str, ShapeRange], call: Any, number: int
) -> Tensors:
    try:
        bound = parameters.bind(*as_arguments(call))
        tensors = private({name: bound[name] for name in sample})
        types = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
        plain_signature(sample, ranges).check({name: tensor.shape for name, tensor in tensors.items()}, types)
    except InputError as error:
        raise InputError(f"inputs[{number}]: {error}") from None
    return tensors
