import numpy as np
import pytest

from onnxtrt.precision import Assignment, choose, lower, search
from tests.graphs import normal
from tests.precision.support import error, network

FEED = {"x": normal(4, 16)}


def layers(count, special=None):
    """Layer `special` adds an offset and takes it away again, which no range shows to be harmful."""
    lines = []
    for i in range(count):
        middle = f"u{i} = Add(m{i}, offset) v{i} = Sub(u{i}, offset)" if i == special else f"v{i} = Neg(m{i})"
        lines.append(f"m{i} = MatMul(x{i or ''}, w) {middle} x{i + 1} = Tanh(v{i})")
    text = f"(float[4,16] x) => (float[4,16] x{count}) {{ {' '.join(lines)} }}"
    return network(text, w=normal(16, 16) / 4, offset=np.float32(900))


class Counted:
    def __init__(self, score):
        self.score, self.seen = score, []

    def __call__(self, assignment):
        self.seen.append(assignment)
        return self.score(assignment)


def test_the_search_finds_a_cancellation_and_keeps_little_else():
    net = layers(12, special=7)
    score = Counted(lambda assignment: error(net, lower(net, assignment), FEED) / 1e-2)
    first = choose(net, "fp16", [FEED])
    assert score.score(first) > 1
    found = search(net, first, [FEED], None, score, 10)
    assert score.score(found) <= 1 and len(score.seen) <= 10
    assert set(found.kept) == {"u7", "v7"} and "search" in found.kept["u7"]


@pytest.mark.parametrize("culprit", ["m0", "v5", "x12"])
def test_a_fault_that_no_simulation_shows_is_narrowed_down(culprit):
    score = Counted(lambda assignment: 0.1 if culprit in assignment.kept else np.inf)
    found = search(layers(12), Assignment("fp16", {"m3": "given"}), [FEED], None, score, 10)
    assert culprit in found.kept and found.kept["m3"] == "given"
    assert len(found.kept) <= 12 and len(score.seen) <= 10


@pytest.mark.parametrize("budget", [0, 1, 2, 10])
def test_nothing_is_returned_if_fp32_fails_too(budget):
    score = Counted(lambda assignment: np.nan)
    assert search(layers(3), Assignment("fp16"), [FEED], None, score, budget) is None
    assert len(score.seen) <= budget
    assert not budget or len(score.seen[-1].kept) == 9
