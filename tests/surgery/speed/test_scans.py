import numpy as np
import pytest

from onnxtrt.surgery.speed.scans import sum_in_blocks
from tests.graphs import network
from tests.surgery.speed.support import declines
from tests.surgery.support import assert_fires


def graph(declared, attributes=""):
    return network(f"({declared} x) => ({declared} y) {{ y = CumSum{attributes}(x, axis) }}", axis=np.int64(-1))


@pytest.mark.parametrize("attributes", ["", "<exclusive=1>", "<reverse=1>", "<exclusive=1, reverse=1>"])
@pytest.mark.parametrize("dtype, shape", [("int32", [9001]), ("int64", [2, 8192])])
def test_the_sums_are_the_same(dtype, shape, attributes):
    values = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
    assert_fires(sum_in_blocks, graph(f"{dtype}{shape}", attributes), {"x": values})


@pytest.mark.parametrize("declared", ["int32[999]", "int32[999,9001]", "int32[n]", "float[9001]"])
def test_other_sums_are_left(declared):
    declines(sum_in_blocks, graph(declared))
