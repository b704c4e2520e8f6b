"""Arithmetic on sizes gives what Python's doubles give."""

import math

import numpy as np
import torch

import onnxtrt
from onnxtrt.reference.runner import Reference
from tests.exporting.support import check, exported


def formulas(n, m):
    ratio, large = n / m, n * 2.0**40
    floats = [
        ratio * m,
        n * 0.1 + m * 0.7,
        n * 0.3 - m * 0.1,
        ratio * 1e12,
        large / (m * 0.7),
        -ratio * 2.5,
        (n - m) * 0.35,
    ]
    floats += [(ratio + 1e-17) * 2.0**48, (n * 0.1 - m * 0.1) * 1e13, ratio * 1e-30, (n - m) / (m * -0.5)]
    whole = [rounding(item) for item in floats for rounding in (torch.sym_int, math.floor, math.ceil, round)]
    return torch.stack([torch.scalar_tensor(item, dtype=torch.int64) for item in whole])


def test_every_rounding_of_float_arithmetic_is_exact():
    def function(x, y):
        return formulas(x.shape[0], y.shape[0])

    result = exported(function, *((torch.zeros(n), torch.zeros(m)) for n, m in [(5, 7), (1, 1), (3000, 3000)]))
    assert not result.calls
    reference = Reference(result.network, threads=1)
    for n, m in [(1, 49), (7, 7), (3000, 1), *np.random.default_rng(0).integers(1, 200, (60, 2)).tolist()]:
        feed = {"in0": np.zeros(n, np.float32), "in1": np.zeros(m, np.float32)}
        assert reference.run(feed)["out0"].tolist() == formulas(n, m).tolist(), (n, m)


class Letterbox(torch.nn.Module):
    def forward(self, x):
        height, width = x.shape[2:]
        scale = torch.sym_min(21 / height, 30 / width)
        return torch.nn.functional.interpolate(x, [1 + torch.sym_int(size * scale) for size in (height, width)])


def test_a_size_that_depends_on_the_last_bit_stays_in_one_engine():
    shapes = {"x": ((1, 1, 40, 40), (1, 1, 64, 64), (1, 1, 100, 100))}
    model = onnxtrt.convert(Letterbox().eval(), torch.ones(1, 1, 64, 64), shapes=shapes, fallback=False)
    for height in (78, 79, 80):
        x = torch.ones(1, 1, height, 50)
        assert model(x).shape == Letterbox()(x).shape


def test_a_wide_range_is_exact_with_tensors_short_enough_for_shapes():
    def function(x):
        n = x.shape[0]
        resized = torch.nn.functional.interpolate(x[None, None], scale_factor=0.7)
        return x[: torch.sym_int(n * 0.7)], x[: math.ceil(3 - 0.1 * n * 3)], torch.arange(0.5, n, 0.7) > 0, resized

    result = check(function, *map(torch.zeros, (90, 20, 170, 5130, 10730, 100_000)))
    constants = [a.t for node in result.network.nodes for a in node.attribute if a.HasField("t")]
    assert max(math.prod(tensor.dims) for tensor in [*constants, *result.network.model.graph.initializer]) <= 64
