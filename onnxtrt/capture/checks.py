"""What is found out before tracing, by running the model in two ways and comparing the results."""

from __future__ import annotations

import copy
import dataclasses
import itertools

import torch

from onnxtrt.capture.arguments import tensors_in
from onnxtrt.capture.eager.sandbox import Sandbox, seeded
from onnxtrt.capture.formats.quantised import has_packed_weights
from onnxtrt.capture.source import first_line
from onnxtrt.core.tolerances import is_close
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.runtime.calling.layout import Group, Layout, Tensors, groups
from onnxtrt.runtime.calling.python import Parameters


def check_training_mode(start: Sandbox, parameters: Parameters, sample: Tensors) -> None:
    training = [name for name, module in start.model.named_modules() if module.training]
    if not training:
        return
    in_eval_mode = start.fork()
    for module in in_eval_mode.model.modules():
        module.training = False
    expected = in_eval_mode.attempt(parameters, sample)
    if expected is None:
        return
    for seed in range(4):
        try:
            run = start.fork().run(parameters, sample, seed)
        except Exception:
            break
        if not run.agrees_with(
            expected if not expected.generators_used else in_eval_mode.fork().run(parameters, sample, seed)
        ):
            break
        if not run.generators_used or seed == 3:
            return
    which = f"its submodule '{training[0]}'" if training[0] else "the model"
    raise InputError(f"{which} is in training mode, which changes the result. Call model.eval() first.")


def check_interpreter(
    script: torch.jit.ScriptModule, device: torch.device, start: Sandbox, parameters: Parameters, sample: Tensors
) -> None:
    """Our TorchScript interpreter is the reference for every later check, so it must agree with PyTorch's."""
    device = torch.device("cpu") if has_packed_weights(start.model) else device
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
    if run.generators_used and gpus:
        return
    ours, theirs = tensors_in(run.result), tensors_in(result)
    pairs = itertools.zip_longest(ours.values(), theirs.values(), fillvalue=torch.empty(0, 0, 7))
    # A GPU rounds differently, which can change an index or a count.
    if not all(is_close(a, b.cpu(), 3e-2 if gpus else 1e-4) or (gpus and not a.is_floating_point()) for a, b in pairs):
        raise ConversionError(f"this TorchScript is not read as PyTorch runs it. {way_out}")


def key_order_matters(start: Sandbox, parameters: Parameters, sample: Tensors) -> bool:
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
