import pytest

from onnxtrt.surgery.speed.pooling import pool_by_slices
from tests.graphs import network
from tests.surgery.speed.support import declines, fires


def graph(pooling, sizes="h,w"):
    return network(f"(float[2,3,{sizes}] x) => (float[2,3,a,b] y) {{ y = {pooling}(x) }}")


@pytest.mark.parametrize("height, width", [(7, 10), (4, 5)])
@pytest.mark.parametrize(
    "pooling",
    [
        "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>",
        "MaxPool<kernel_shape=[2,3], strides=[3,1], dilations=[1,2]>",
        "MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>",
        "AveragePool<kernel_shape=[2,2], strides=[2,2]>",
        "AveragePool<kernel_shape=[3,2], pads=[1,0,2,1]>",
        "AveragePool<kernel_shape=[3,3], strides=[2,1], pads=[1,1,1,1], count_include_pad=1>",
    ],
)
def test_no_pooling_is_left(pooling, height, width):
    assert not {"MaxPool", "AveragePool"}.intersection(fires(pool_by_slices, graph(pooling), h=height, w=width))


def test_fixed_sizes_are_left():
    declines(pool_by_slices, graph("MaxPool<kernel_shape=[2,2]>", "8,8"))
