"""A user's model -> one graph, or a host around several."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxtrt import samples
from onnxtrt.capture.arguments import as_arguments, describe_call, private
from onnxtrt.capture.eager.encoders import keep_padding_zero
from onnxtrt.capture.eager.modes import WeightWritten
from onnxtrt.capture.eager.sandbox import Sandbox, is_close, seeded
from onnxtrt.capture.formats.exported import ExportedModule
from onnxtrt.capture.graph import Captured, Job, capture_graph
from onnxtrt.capture.hosting.host import PythonHost
from onnxtrt.capture.hosting.parts import split
from onnxtrt.capture.shapes.ties import extended
from onnxtrt.capture.source import NeedsHost, first_line, place_of_forward
from onnxtrt.capture.trials import plain_signature
from onnxtrt.core.program import Host
from onnxtrt.core.quiet import quiet
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tensors import dtype_name
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.runtime.calling.layout import Describer, Group, Layout, Tensors, groups, leaves
from onnxtrt.runtime.calling.python import Parameters

Shapes = Mapping[str, Sequence[Sequence[int]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Capture:
    """Without a host there is exactly one graph. `eager_seconds` is the time that the model itself ran for."""

    graphs: list[Captured]
    host: Host | None = None
    eager_seconds: float = 0.0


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
    if isinstance(model, torch.export.ExportedProgram):
        held: Any = [*model.state_dict.values(), *model.constants.values()]
    else:
        held = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, torch.nn.Module) else ()
    given = Describer()
    given.describe(sample, "")
    tensors = (item for item in itertools.chain(held, given.values) if isinstance(item, torch.Tensor))
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        return ExportedModule(model)
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return as_module(model.module)
    if isinstance(model, torch.nn.Module):
        inner = getattr(model, "_orig_mod", None)  # what torch.compile wraps
        return model if inner is None else as_module(inner)
    if isinstance(model, Mapping):
        raise InputError("the model is a state dict. Load it into its model and give that.")
    raise InputError(
        f"the model is a {type(model).__name__}. Give a torch.nn.Module, an ExportedProgram or an ONNX model."
    )


def _capture(
    model: torch.nn.Module,
    sample: Any,
    kwargs: Mapping[str, Any] | None,
    shapes: Shapes | None,
    inputs: Sequence[Any],
    share_weights: bool,
) -> Capture:
    start, device = Sandbox(model, share_weights), model_device(model, (sample, kwargs))
    keep_padding_zero(start.model)
    parameters, tensors = describe_call(start.model, as_arguments(sample), kwargs)
    if not tensors:
        raise InputError("the sample holds no tensor. Give the tensors that the model is called with.")
    ranges = extended(start, parameters, tensors, _ranges(parameters, tensors, shapes), shapes or ())
    calls = [tensors, *(_another(parameters, tensors, ranges, call, number) for number, call in enumerate(inputs))]
    _check_mode(start, parameters, tensors)
    if isinstance(model, torch.jit.ScriptModule):
        _check_interpreter(model, device, start, parameters, tensors)
    parameters = dataclasses.replace(parameters, ordered=_order_matters(start, parameters, tensors))
    job = Job("", start, parameters, calls, len(calls), ranges)
    whole = None
    try:
        graph = capture_graph(job)
        whole = graph if _accepts(graph, sample) else None
        if graph.convention.parameters.distinct and not (whole and graph.convention.written):
            reason = "Python code depends on whether two arguments are the same tensor"
            raise NeedsHost(reason, place_of_forward(start.model), "Give a sample of separate tensors.")
        return Capture([graph], None, start.stopwatch.seconds)
    except NeedsHost as problem:
        parts, replays, changed = split(job, problem.probes)
        if parts:
            host = PythonHost(model, device, parameters, problem, replays, changed)
            return Capture(parts, host, start.stopwatch.seconds)
        if whole:  # which refuses a call with one tensor twice
            return Capture([whole], None, start.stopwatch.seconds)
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


def _another(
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


def _check_mode(start: Sandbox, parameters: Parameters, sample: Tensors) -> None:
    training = [name for name, module in start.model.named_modules() if module.training]
    if not training:
        return
    calm = start.fork()
    for module in calm.model.modules():
        module.training = False
    expected = calm.attempt(parameters, sample)
    if expected is None:
        return
    for seed in range(4):
        try:
            run = start.fork().run(parameters, sample, seed)
        except Exception:
            break
        if not run.agrees_with(expected if not expected.drew else calm.fork().run(parameters, sample, seed)):
            break
        if not run.drew or seed == 3:
            return
    which = f"its submodule '{training[0]}'" if training[0] else "the model"
    raise InputError(f"{which} is in training mode, which changes the result. Call model.eval() first.")


def _check_interpreter(
    script: torch.jit.ScriptModule, device: torch.device, start: Sandbox, parameters: Parameters, sample: Tensors
) -> None:
    """Everything is compared with our reading of the TorchScript, so that is compared with PyTorch's own."""
    args, kwargs = parameters.split(parameters.build({k: v.to(device, copy=True) for k, v in sample.items()}))
    gpus = [device] if device.type == "cuda" else []
    try:
        with seeded(0), torch.random.fork_rng(gpus), torch.no_grad(), torch.jit.optimized_execution(False):
            result = copy.deepcopy(script)(*args, **kwargs)
    except Exception as error:
        cause = (str(error).strip().splitlines() or [""])[-1]
        raise InputError(f"the model itself fails on the sample ({cause}). Give arguments that it accepts.") from error
    way_out = "Convert the module that it was made from."
    try:
        run = start.fork().run(parameters, sample)
    except Exception as error:
        raise ConversionError(f"this TorchScript cannot be read ({first_line(error)}). {way_out}") from error
    if run.drew and gpus:
        return
    theirs, ours = Describer(), Describer()
    theirs.describe(result, "")
    ours.describe(run.result, "")
    pairs = itertools.zip_longest(ours.tensors.values(), theirs.tensors.values(), fillvalue=torch.empty(0, 0, 7))
    # A GPU rounds differently, which can change an index or a count.
    if not all(is_close(a, b.cpu(), 3e-2 if gpus else 1e-4) or (gpus and not a.is_floating_point()) for a, b in pairs):
        raise ConversionError(f"this TorchScript is not read as PyTorch runs it. {way_out}")


def _order_matters(start: Sandbox, parameters: Parameters, sample: Tensors) -> bool:
    found = (group for layout in parameters.arguments.values() for group in groups(layout))
    if not any(group.kind == "dict" and len(group.items) > 1 for group in found):
        return False
    arguments = {name: _reversed(layout) for name, layout in parameters.arguments.items()}
    runs = [
        start.fork().attempt(item, sample)
        for item in (parameters, dataclasses.replace(parameters, arguments=arguments))
    ]
    return not (runs[0] and runs[1] and runs[0].agrees_with(runs[1]))


def _reversed(layout: Layout) -> Layout:
    if not isinstance(layout, Group):
        return layout
    keys = list(layout.items)[:: -1 if layout.kind == "dict" else 1]
    return dataclasses.replace(layout, items={key: _reversed(layout.items[key]) for key in keys})
