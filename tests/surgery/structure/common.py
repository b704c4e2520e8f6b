import numpy as np

from onnxtrt.surgery import operate
from tests.surgery.support import assert_builds, assert_same, bounds_from


def ints(*values):
    return np.array(values, np.int64)


def repaired(before, *feeds, builds=True):
    """The network after all of surgery, shown to give the same results and to build."""
    after = operate(before, bounds=bounds_from(before, feeds)).network
    assert_same(before, after, feeds)
    if builds:
        assert_same(before, assert_builds(after, feeds), feeds)
    return after


def declared_shape(network, name):
    graph = network.model.graph
    declared = next(value for value in (*graph.output, *graph.value_info) if value.name == name).type.tensor_type
    return [dim.dim_param or dim.dim_value for dim in declared.shape.dim] if declared.HasField("shape") else None
