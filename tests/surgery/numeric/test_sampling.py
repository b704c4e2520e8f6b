import numpy as np
import pytest

from onnxtrt.reference.runner import Reference
from onnxtrt.surgery.numeric.sampling import expand_bernoulli, expand_multinomial
from onnxtrt.surgery.random_numbers import pin_random_numbers
from tests.surgery.one_node import one_node
from tests.surgery.support import apply, assert_builds, assert_same

CHANCES = np.float32([0, 0.1, 0.9, 0])


def rewritten(step, graph, feed):
    after = assert_builds(apply(step, graph).network, [feed])
    assert_same(pin_random_numbers(graph), pin_random_numbers(after), [feed])
    return Reference(after).run(feed)["out0"]


def test_bernoulli_gives_one_with_the_given_chance():
    sampled = rewritten(expand_bernoulli, *one_node("Bernoulli", np.tile(CHANCES, (4000, 1)), seed=1.0))
    assert sampled.mean(0) == pytest.approx(CHANCES, abs=0.02)


def test_multinomial_picks_each_class_with_its_chance():
    logits = np.log(CHANCES[None] + np.float32(1e-30))
    sampled = rewritten(expand_multinomial, *one_node("Multinomial", logits, sample_size=4000, seed=1.0))
    assert np.bincount(sampled[0], minlength=4) / 4000 == pytest.approx(CHANCES, abs=0.02)
