"""Exporting a group of calls as one module, and saying call by call where a result differs from PyTorch's."""

import functools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from onnxtrt.core.tensors import to_numpy, to_torch
from tests.exporting.support import exported
from tests.symbolic.extremes import known
from tests.symbolic.extremes.table import GROUPS

SHOWN = 3


def number(function, x, y):
    value = function(x.shape[0], y.shape[0])
    kinds = {(bool, torch.SymBool): torch.bool, (int, torch.SymInt): torch.int64, object: torch.float32}
    return torch.scalar_tensor(value, dtype=next(dtype for kind, dtype in kinds.items() if isinstance(value, kind)))


NAMES = {"torch": torch, "F": F, "math": math, "inf": math.inf, "number": number}


def evaluate(calls, inputs):
    """(call, tensor) for each result of each call."""
    with warnings.catch_warnings(action="ignore"):
        return [(call, result) for call in calls for result in tree_leaves(eval(call, NAMES | inputs))]


def expected(calls, inputs):
    """Without oneDNN, whose results depend on the processor: with AVX-512 its GELU overflows."""
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
        return evaluate(calls, inputs)


@functools.cache
def export_group(name):
    group = GROUPS[name]

    def module(*tensors):
        return [result for _, result in evaluate(group.calls, dict(zip(group.inputs[0], tensors, strict=True)))]

    return exported(module, *(tuple(inputs.values()) for inputs in group.inputs))


def feeds_of(name):
    return [{f"in{n}": to_numpy(x) for n, x in enumerate(inputs.values())} for inputs in GROUPS[name].inputs]


def assert_agrees(name, run, on_gpu=False):
    """`run` takes a feed to the graph's outputs. A failure has a paragraph for each call that differs."""
    group, found = GROUPS[name], {}
    for inputs, feed in zip(group.inputs, feeds_of(name), strict=True):
        results = run(feed)
        for index, (call, want) in enumerate(expected(group.calls, inputs)):
            got = to_torch(results[f"out{index}"]).to(want.dtype)
            for kind, example in differences(call, inputs, got, want, len(group.inputs) == 1, on_gpu):
                found.setdefault(call, {}).setdefault(kind, []).append(example)
    report = [f"{len(found)} of the {len(group.calls)} calls in '{name}' differ from PyTorch."]
    for call, kinds in found.items():
        report.append(call)
        report += [f"    {len(rows)} {kind}, such as {'; '.join(spaced(rows))}" for kind, rows in kinds.items()]
    if found:
        pytest.fail("\n".join(report), pytrace=False)


def differences(call, inputs, got, want, by_row, on_gpu):
    """(the kind of input, an example) for each row that differs, or for the whole result."""
    shapes = [list(x.shape) for x in inputs.values()]
    if got.shape != want.shape:
        yield "in shape", f"{list(got.shape)}, not {list(want.shape)}, for {shapes}"
        return
    right = got == want
    if want.is_floating_point():
        right = torch.isclose(got, want, *known.tolerances(call, on_gpu), equal_nan=True)
    if right.all():
        return
    if not by_row or not inputs["x"].numel():
        yield "runs", f"shapes {shapes}: {text(got)}, not {text(want)}"
        return
    wrong = ~right.reshape(len(right), -1).all(1) & ~known.left_out(call, inputs, on_gpu)
    for row in wrong.nonzero().flatten().tolist():
        numbers = torch.cat([x[row].flatten() for x in inputs.values()])
        kind = "with NaN" if numbers.isnan().any() else "with an infinity" if numbers.isinf().any() else "finite"
        given = ", ".join(f"{key} = {text(x[row])}" for key, x in inputs.items())
        yield kind, f"{given}: {text(got[row])}, not {text(want[row])}"


def spaced(rows):
    return rows[:: math.ceil(len(rows) / SHOWN)]


def text(tensor):
    return " ".join(f"{item:.6g}" if isinstance(item, float) else str(item) for item in tensor.flatten()[:8].tolist())
