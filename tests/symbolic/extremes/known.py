"""What is known to differ from PyTorch. docs/operators.md lists each kind, and the two must stay in step."""

import math
import re

import torch

RELATIVE, ABSOLUTE = 1e-4, 1e-30

# Pattern of the call: its absolute tolerance. These take a small result as the difference of larger numbers.
CANCELLING = {
    r"\.(sigmoid|elu|selu|celu|tanhshrink|logaddexp2)\(": 2e-7,
    r"silu": 2e-6,
    r"(group|instance)_norm": 1e-4,
}


def has_nan(x):
    return x.isnan().reshape(len(x), -1).any(1)


def has_infinity(x):
    return x.isinf().reshape(len(x), -1).any(1)


def beyond(x, limit):
    return ((x > limit) | (x < -limit)).reshape(len(x), -1).any(1)


# Pattern of the call: the rows of its inputs that are left out.
DIFFERENCES = {
    r"arg(max|min)|(max|min)\(x, 1\)\.indices|max_pool|'a?(max|min)'": lambda x: has_nan(x),
    r"max_pool": lambda x: (x == -math.inf).all(1),
    r"\.(sort|topk|kthvalue)\(": lambda x: has_nan(x) & has_infinity(x),
    r"topk": lambda x: has_nan(x),
    r"'linear'": lambda x: (special := has_nan(x) | has_infinity(x)) | special.roll(-1),
    r"copysign\(torch.ones_like": lambda x: x.isnan(),
    r"copysign.*trunc": lambda x: x.abs() < 1,
    r"copysign.*x\*0": lambda x: x.isinf(),
    r"^x % 3": lambda x: beyond(x / 3, 2.0**44),
    r"^torch.(fmod|remainder)\(x, y\)": lambda x, y: beyond(x / y, 2.0**44) & x.isfinite() & (y != 0),
    r"\.glu\(": lambda x, y: y < -8,
    # PyTorch overflows or cancels on the way, or the graph does.
    r"hardswish|addcmul": lambda x, y=None: beyond(x, 1e38) & x.isfinite(),
    r"softplus\(x, 1, 1000\)": lambda x: (x > 88) & (x <= 1000),
    r"var_mean": lambda x: has_infinity(x),
    r"linalg.cross": lambda x: beyond(x, 1e14),
    # Faults of ONNX Runtime in int64.
    r"^torch.(sum|prod)\(x, 1\)|scatter_add": lambda x: (
        (x.double().abs().clamp(min=1).prod(1) > 2**53) & (x.dtype == torch.int64)
    ),
    r"^torch.a?(max|min)\(x, 1\)": lambda x: beyond(x, 2**31 - 1) & (x.dtype == torch.int64),
}

# Engines may round products to TF32 and use the GPU's fast forms of functions.
ENGINE_RELATIVE, ENGINE_ABSOLUTE = 2e-3, 1e-6
ENGINE_DIFFERENCES = {
    # Clip, Max and Min pass over a NaN, and so does what is built from them.
    r"^F\.(celu|hardtanh|relu6)\(x[,)]|^x\.clamp\((-1, 1|min=0|-100, 100)\)": lambda x, y=None: x.isnan(),
    r"^torch\.(maximum|minimum)\(|^x\.clamp\((min=)?y": lambda x, y: y.isnan() & ~x.isnan(),
    r"hypot|complex\(x, y\)\.abs": lambda x, y: y.isnan() & x.isfinite(),
    r"cum(max|min)": lambda x: has_nan(x) & ~x[:, 0].isnan(),
    # PyTorch overflows on the way, and the engine does not.
    r"^torch\.(cosh|sinh)\(": lambda x: (x.abs() > 88.7) & (x.abs() < 89.5),
    r"^F\.gelu\(x\)": lambda x: x.isposinf(),
    r"poisson_nll_loss": lambda x, y: (x > 88.7) & (x < 177.5) & (x * y).isposinf(),
    # The engine doubles x before it halves it.
    r"gelu.*tanh": lambda x: (x > 1.7e38) & x.isfinite(),
}


def left_out(call, inputs, on_gpu):
    rules = [*DIFFERENCES.items(), *(ENGINE_DIFFERENCES.items() if on_gpu else ())]
    rows = torch.zeros(len(inputs["x"]), dtype=torch.bool)
    for pattern, rule in rules:
        if re.search(pattern, call):
            rows |= rule(**inputs)
    return rows


def tolerances(call, on_gpu):
    """The relative one and the absolute one."""
    relative, absolute = (ENGINE_RELATIVE, ENGINE_ABSOLUTE) if on_gpu else (RELATIVE, ABSOLUTE)
    return relative, max([absolute, *(limit for pattern, limit in CANCELLING.items() if re.search(pattern, call))])
