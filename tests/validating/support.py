"""Validators and candidates made of small ONNX graphs."""

import numpy as np

from onnxtrt.core.program import Part, Trial
from onnxtrt.core.signature import Signature
from onnxtrt.reference.runner import Reference
from onnxtrt.validate import Validator
from tests.graphs import network, normal


def part(net, *feeds, expected=None, name=""):
    """The first feed is the user's sample. `expected` is a function of a feed that stands for PyTorch."""
    trials = [
        Trial(f"input {index}", feed, expected and expected(feed), given=index == 0) for index, feed in enumerate(feeds)
    ]
    return Part(name, net, Signature(()), None, trials)


def check(net, feed, candidate, stage="surgery", tolerance=None, **options):
    """`candidate` is a network or a function of a feed."""
    run = candidate if callable(candidate) else Reference(candidate).run
    return Validator(part(net, feed), tolerance).check(stage, run, "candidate", **options)


def altered(net, change):
    """A candidate that gives the right results, and then lets `change` write into them."""

    def run(feed):
        results = {name: np.array(value) for name, value in Reference(net).run(feed).items()}
        change(results)
        return results

    return run


def layers(count, prefix="", **replaced):
    """A residual network that neither loses nor magnifies a change. Keywords replace weights, as `w3=...`."""
    weights = {f"w{i}": normal(8, 8, seed=i) / 8 for i in range(count)} | replaced
    names = ["x", *(f"{prefix}h{i}" for i in range(1, count)), "y"]
    lines = [
        f"[{prefix}matmul{i}] {prefix}m{i} = MatMul({names[i]}, w{i})"
        f" [{prefix}tanh{i}] {prefix}t{i} = Tanh({prefix}m{i})"
        f" [{prefix}add{i}] {names[i + 1]} = Add({names[i]}, {prefix}t{i})"
        for i in range(count)
    ]
    return network(f"(float[4,8] x) => (float[4,8] y) {{ {' '.join(lines)} }}", **weights)
