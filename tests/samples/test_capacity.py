"""A range may be far wider than the machine can run. The models here are formulas for the cost of a run."""

import math

import numpy as np
import pytest

from onnxtrt.core.program import Trial
from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.samples import capacity
from onnxtrt.samples.capacity import Capacity, Cost
from onnxtrt.samples.choosing import Chooser, Refused

LIMIT = 1e6


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(capacity, "budget", lambda device: Cost(LIMIT, LIMIT))


def chosen(cost, low, sample, high, opt=None, conditions=()):
    """The trials' shapes, the notes, and the most that any run cost, the measuring ones included."""
    spent = []

    def measure(feed):
        spent.append(cost(*feed["x"].shape))
        return spent[-1]

    def make_trial(label, feed):
        measure(feed)
        return Trial(label, feed)

    spec = TensorSpec("x", "float32", low, opt or sample, high, ("a", "b")[: len(low)])
    chooser = Chooser(make_trial)
    feed = {"x": np.random.default_rng(0).random(sample, np.float32)}
    for variation in Capacity(feed, measure).variations(Signature((spec,), conditions)):
        chooser.add(variation)
    most = max(max(each.memory, each.flops) for each in spent)
    return [trial.feed["x"].shape for trial in chooser.trials], chooser.notes, most


@pytest.mark.parametrize("formula", [lambda n: 100 * n, lambda n: max(300 * n, n * n), lambda n: n**3])
@pytest.mark.parametrize("limited", ["memory", "arithmetic"])
def test_the_largest_trial_is_near_the_budget_and_nothing_far_beyond_it_runs(formula, limited):
    def cost(n):
        return Cost(formula(n), 1) if limited == "memory" else Cost(1, formula(n))

    shapes, (note,), most = chosen(cost, (1,), (2,), (2**40,))
    (largest,) = max(shapes)
    assert LIMIT / 4 < formula(largest) <= LIMIT and most <= 4 * LIMIT
    assert note.startswith("Not checked on the largest shapes: they need more")
    assert note.endswith(f"The trial 'shapes {largest}' takes its place.")


def test_the_note_names_what_falls_short():
    assert "more memory" in chosen(lambda n: Cost(100 * n, n), (1,), (2,), (50_000,))[1][0]
    assert "more arithmetic" in chosen(lambda n: Cost(n, 100 * n), (1,), (2,), (50_000,))[1][0]


@pytest.mark.parametrize("high", [8, 3000, 9000])
def test_a_range_that_fits_is_checked_at_its_top(high):
    shapes, notes, _ = chosen(lambda n: Cost(100 * n, 100 * n), (1,), (2,), (high,))
    assert (high,) in shapes and not notes


def test_dimensions_that_do_not_fit_together_are_each_checked_at_their_top():
    shapes, _, most = chosen(lambda batch, length: Cost(batch * length**2, 1), (1, 1), (2, 8), (4096, 512))
    assert {(1, 512), (4096, 1)} <= set(shapes) and (4096, 512) not in shapes and most <= 4 * LIMIT


def test_optimal_shapes_that_do_not_fit_are_replaced_too():
    shapes, notes, _ = chosen(lambda n: Cost(1000 * n, 1), (1,), (2,), (10**6,), opt=(10**5,))
    assert max(shapes) <= (1000,) and "optimal shapes" in notes[0] and "largest shapes" in notes[1]


def test_a_smaller_size_keeps_to_the_conditions_and_to_the_stride_of_the_range():
    assert max(chosen(lambda n: Cost(n * n, 1), (28,), (224,), (14_000,))[0])[0] % 28 == 0
    shapes, _, _ = chosen(lambda n: Cost(n * n, 1), (3,), (13,), (10_003,), conditions=("a % 10 == 3",))
    assert max(shapes)[0] % 10 == 3 and max(shapes) > (400,)


def test_a_model_that_takes_no_sizes_in_between_is_checked_at_the_top_if_memory_allows():
    def cost(n):
        if n not in (1, 2, 5000):
            raise Refused("no")
        return Cost(n, 1000 * n)

    assert (5000,) in chosen(cost, (1,), (2,), (5000,))[0]


def test_a_sample_that_is_over_the_budget_itself_is_still_checked_at_twice_its_size():
    assert (2,) in chosen(lambda n: Cost(5 * LIMIT * n, 5 * LIMIT * n), (1,), (1,), (64,))[0]


@pytest.mark.gpu
def test_on_a_gpu_only_memory_is_limited(monkeypatch):
    import torch

    monkeypatch.undo()
    found = capacity.budget("cuda:0")
    assert found.flops == math.inf and 0 < found.memory < torch.cuda.mem_get_info(0)[1]
