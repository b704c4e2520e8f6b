"""Hundreds of faults are planted in varied graphs and in their results. All must fail; honest rounding must pass."""

import functools

import numpy as np
import pytest

from onnxtrt import precision, surgery
from onnxtrt.reference.runner import Reference
from onnxtrt.validate import Validator
from tests.graphs import network, normal
from tests.validating.support import part

BODY = "a = MatMul(x, w1) b = Tanh(a) h = MatMul(b, w2)"
# name: (outputs, the nodes after BODY, and pairs of a piece of text and a faulty form of it)
GRAPHS = {
    "logits": ("float[] y", "y = Add(h, row)", [("Add", "Sub"), ("Add(h, row)", "Identity(h)")]),
    "features": ("float[] y", "r = Relu(h) y = Mul(r, row)", [("Relu", "Abs"), ("Relu", "LeakyRelu<alpha=0.2>")]),
    "probabilities": ("float[] y", "y = Softmax(h)", [("Softmax", "Softmax<axis=0>"), ("Softmax", "Sigmoid")]),
    "large mean": ("float[] y", "y = Add(h, hundred)", [("Add(h, hundred)", "Sub(hundred, h)")]),
    "falling scales": ("float[] y", "y = Mul(h, falling)", [("falling)", "clipped)")]),
    "normalised": ("float[] y", "y = LayerNormalization(h, row)", [("(h, row)", "(h, row, row)")]),
    "gated": (
        "float[] y",
        "c = Greater(h, half) n = Neg(b) y = Where(c, b, n)",
        [("Greater", "Less"), ("h, half", "h, more"), ("c, b, n", "c, b, b")],
    ),
    "classes": ("int64[] y", "y = ArgMax<axis=1, keepdims=0>(h)", [("ArgMax", "ArgMin"), ("(h)", "(a)")]),
    "levels": (
        "int32[] y",
        "t = Mul(h, eight) r = Round(t) y = Cast<to=6>(r)",
        [("Round", "Floor"), ("Round", "Ceil")],
    ),
    "best rows": (
        "float[] y, int64[] labels",
        "s = ReduceMax<keepdims=0>(h, one) v, i = TopK(s, k) y = Gather(b, i) labels = Gather(names, i)",
        [("TopK", "TopK<largest=0>"), ("ReduceMax", "ReduceMean"), ("(b, i)", "(h, i)")],
    ),
    "kept rows": (
        "float[] y",
        "s = ReduceMean<keepdims=0>(h, one) c = Greater(s, zero) y = Compress<axis=0>(b, c)",
        [("Greater", "Less"), ("s, zero", "s, tenth")],
    ),
}
BODY_FAULTS = [("Tanh", "Softsign"), ("Tanh", "Identity"), ("b, w2", "b, w1"), ("x, w1", "x, holed")]


def graph(kind, seed, fault=("", "")):
    outputs, nodes, _ = GRAPHS[kind]
    w1, falling = normal(32, 32, seed=seed) / 4, np.geomspace(1, 2000, 32).astype("f")
    scalars = {"hundred": 100, "half": 0.5, "more": 0.6, "eight": 8, "zero": 0, "tenth": 0.1}
    constants = {name: np.float32(value) for name, value in scalars.items()} | {
        "w1": w1,
        "w2": normal(32, 32, seed=seed + 100) / 3,
        "holed": w1 * (np.arange(32) >= 4)[:, None],
        "row": 1 + normal(32, seed=seed) / 4,
        "falling": falling,
        "clipped": falling.clip(4),
        "one": [1],
        "k": [40],
        "names": np.arange(120) % 7,
    }
    body = f"{BODY} {nodes}".replace(*fault) if fault[0] else f"{BODY} {nodes}"
    return network(f"(float[120,32] x) => ({outputs}) {{ {body} }}", **constants)


@functools.cache
def setting(kind, seed):
    feed = {"x": normal(120, 32, seed=seed)}
    return feed, Validator(part(graph(kind, seed), feed))


def in_half(net, feed):
    repaired = surgery.operate(net).network
    lowered = precision.lower(repaired, precision.Assignment("fp16"))
    return Reference(precision.simulate(lowered)).run(feed)


def passes(kind, seed, results):
    return setting(kind, seed)[1].check("engine", lambda feed: results, "", precision="fp16").passed


def spoiled(value, rng):
    """Faults of a result, by name."""
    rows, other = len(value), value.copy()
    far = np.abs(value.astype("d") - value[0]).reshape(rows, -1).max(1).argmax()
    other[[0, far]] = value[[far, 0]]
    yield "two rows swapped", other
    other = value.copy()
    other[far] = value[0]
    yield "a row repeated", other
    yield "all zeros", np.zeros_like(value)
    yield "rows shuffled", rng.permutation(value)
    yield "rows shifted", np.roll(value, 1, 0)
    yield "a fifth of the rows lost", value[: -rows // 5]
    yield "the first row everywhere", np.broadcast_to(value[0], value.shape).copy()
    if value.dtype.kind != "f":
        yield "every tenth is one more", value + (rng.random(value.shape) < 0.1).astype(value.dtype)
        return
    yield "the mean everywhere", np.full_like(value, value.mean())
    yield "a fifth less variation", value.mean() + (value - value.mean()) * np.float32(0.8)
    yield "noise", value + (rng.standard_normal(value.shape) * value.std() / 5).astype("f")
    for channel in (0, int(rng.integers(1, 31))):
        for name, new in (("zero", 0), ("its mean", value[:, channel].mean()), ("the next", value[:, channel + 1])):
            other = value.copy()
            other[:, channel] = new
            yield f"channel {channel} is {name}", other
    other = value.copy()
    other.flat[rng.integers(value.size)] = np.nan
    yield "one NaN", other


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", GRAPHS)
def test_honest_rounding_passes_and_every_spoiled_result_fails(kind, seed):
    honest, rng = in_half(graph(kind, seed), setting(kind, seed)[0]), np.random.default_rng(seed)
    assert passes(kind, seed, honest)
    faults = [(name, *fault) for name, value in honest.items() for fault in spoiled(value, rng)]
    assert len(faults) >= 8
    assert [(name, fault) for name, fault, value in faults if passes(kind, seed, honest | {name: value})] == []


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", GRAPHS)
def test_every_faulty_graph_fails(kind, seed):
    feed = setting(kind, seed)[0]
    faults = [*BODY_FAULTS, *GRAPHS[kind][2]]
    assert [fault for fault in faults if passes(kind, seed, Reference(graph(kind, seed, fault)).run(feed))] == []
