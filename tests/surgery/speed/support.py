"""Checks for the rewrites for speed, which run on graphs with random inputs of the declared shapes."""

import numpy as np

from onnxtrt.surgery import operate, repairs
from tests.graphs import normal
from tests.surgery.support import apply, assert_declines, assert_fires, assert_same, operators


def feed_for(network, **sizes):
    feed = {}
    for seed, value in enumerate(network.inputs):
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in value.type.tensor_type.shape.dim]
        values = normal(*shape, seed=seed)
        feed[value.name] = values > 0 if value.type.tensor_type.elem_type == 9 else np.asarray(values)
    return feed


def fires(step, network, tolerance=1e-5, **sizes):
    """The operators after the rewrite, which agrees with the original and builds."""
    return operators(assert_fires(step, network, feed_for(network, **sizes), tolerance=tolerance))


def declines(step, network):
    assert_declines(step, network)


def agrees(step, network):
    """Without a build, for property tests. Returns whether the rewrite fired."""
    outcome = apply(step, network)
    assert_same(network, outcome.network, [feed_for(network)])
    return step.name in [entry.name for entry in outcome.rewrites]


def sped_up(network, *steps):
    return operate(network, [*repairs(), *steps])
