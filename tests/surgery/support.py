"""The checks that every rewrite gets: it fires, the results agree, and TensorRT builds it; or it declines."""

import numpy as np
import onnx

from onnxtrt.build import Builder
from onnxtrt.core.network import all_nodes
from onnxtrt.core.segments import Plan, Profile
from onnxtrt.ir.passes import Kind
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery import operate, repairs
from onnxtrt.tensorrt_api import Fault

ROUNDS = 8


def operators(network):
    return [node.op_type for node in all_nodes(network.nodes)]


def bounds_from(network, feeds):
    def bounds(name):
        if name not in {*network.input_names, *(output for node in network.nodes for output in node.output)}:
            return None
        shapes = np.array([Reference(network, outputs=[name]).run(feed)[name].shape for feed in feeds], int)
        return tuple(shapes.min(0).tolist()), tuple(shapes.max(0).tolist())

    return bounds


def apply(step, network, feeds=(), faults=tuple(Fault)):
    """All repairs and `step`, with every node that `step` is for taken as rejected, and by default every fault."""
    network = operate(network, []).network
    rejected = set()
    if step.kind is Kind.WHEN_REJECTED:
        rejected = {
            node.name
            for node in all_nodes(network.nodes)
            if not step.operators or f"{node.domain}.{node.op_type}".lstrip(".") in step.operators
        }
    passes = repairs() if step in repairs() else [*repairs(), step]
    bounds = bounds_from(network, feeds) if feeds else lambda _: None
    return operate(network, passes, rejected=rejected, bounds=bounds, faults=faults)


def cast_for(network, feed):
    types = {value.name: value.type.tensor_type.elem_type for value in network.inputs}
    return {name: np.asarray(feed[name]).astype(onnx.helper.tensor_dtype_to_np_dtype(t)) for name, t in types.items()}


def assert_same(before, after, feeds, tolerance=1e-5):
    """Integers are equal; floats differ by at most `tolerance` of the output's largest magnitude."""
    assert (after.input_names, after.output_names) == (before.input_names, before.output_names)
    old, new = Reference(before, threads=1), Reference(after, threads=1)
    for feed in feeds:
        results = new.run(cast_for(after, feed))
        for name, want in old.run(feed).items():
            got = results[name].astype(want.dtype)
            assert got.shape == want.shape, name
            if want.dtype.kind == "f":
                scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=name)


def profile_of(feeds):
    shapes = {name: np.array([np.shape(feed[name]) for feed in feeds], int) for name in feeds[0]}
    return Profile({n: tuple(tuple(row.tolist()) for row in (s.min(0), s[0], s.max(0))) for n, s in shapes.items()})


def assert_builds(network, feeds):
    """The real builder takes it whole, once the nodes that it names are rewritten. Returns the network it took."""
    with Builder() as builder:
        for _ in range(ROUNDS):
            result = builder.build(network, profile_of(feeds))
            if isinstance(result, Plan):
                return network
            bounds = bounds_from(network, [cast_for(network, feed) for feed in feeds])
            outcome = operate(network, rejected=set(result.nodes), bounds=bounds, faults=tuple(Fault))
            assert outcome.rewrites, (result, outcome.declined)
            network = outcome.network
    raise AssertionError(f"still refused after {ROUNDS} rounds: {result}")


def assert_fires(step, network, *feeds, tolerance=1e-5):
    """Give feeds of the smallest and the largest shapes to test a dynamic graph. Returns the rewritten network."""
    outcome = apply(step, network, feeds)
    assert step.name in [entry.name for entry in outcome.rewrites], outcome.declined
    assert_same(network, outcome.network, feeds, tolerance)
    built = assert_builds(outcome.network, feeds)
    if built is not outcome.network:
        assert_same(network, built, feeds, tolerance)
    return outcome.network


def assert_declines(step, network, *feeds, reason=None):
    """The pass leaves the graph alone; if `reason` is given, it says so in those words."""
    outcome = apply(step, network, feeds)
    assert step.name not in [entry.name for entry in outcome.rewrites]
    if reason is not None:
        assert any(reason in text for text in outcome.declined.values()), outcome.declined
    return outcome.network
