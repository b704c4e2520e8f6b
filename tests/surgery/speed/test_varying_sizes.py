import time

import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.surgery.speed.varying_sizes import deconvolve_by_phases, pool_by_slices, widen_convolution
from tests.graphs import network, normal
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


@pytest.mark.parametrize(
    "kernel, attributes",
    [
        ((2, 2), "strides=[2,2]"),
        ((4, 3), "strides=[2,2], pads=[1,1,1,1], output_padding=[0,1]"),
        ((1, 3), "strides=[3,1], output_padding=[2,0], group=2"),
        ((7,), "strides=[4], pads=[2,0], group=4"),
        ((2, 3, 2), "strides=[2,2,1]"),
    ],
)
def test_no_deconvolution_is_left(kernel, attributes):
    sizes, groups = (
        dict(zip("abc", (5, 6, 4)[: len(kernel)], strict=False)),
        int(attributes.partition("group=")[2] or 1),
    )
    text = f"(float[2,4,{','.join(sizes)}] x) => (y) {{ y = ConvTranspose<{attributes}>(x, w, bias) }}"
    before = network(text, w=normal(4, 3, *kernel), bias=normal(3 * groups))
    assert "ConvTranspose" not in fires(deconvolve_by_phases, before, **sizes)


def convolution(sizes, kernel, attributes="", groups=1):
    text = f"(float[2,4,{sizes}] x) => (y) {{ y = Conv<group={groups}{attributes}>(x, w, b) }}"
    return network(text, w=normal(4, 4 // groups, *kernel), b=normal(4))


@pytest.mark.parametrize(
    "settings",
    [
        ("h,w", (1, 1)),
        ("h,7", (3, 1), ", pads=[1,0,0,2], dilations=[2,3], strides=[2,1]", 2),
        ("w", (1,)),
        ("w", (3,), ", pads=[1,2], dilations=[2], strides=[3]", 4),
    ],
)
def test_a_convolution_is_widened(settings):
    assert fires(widen_convolution, convolution(*settings), h=6, w=9).count("Conv") == 1


@pytest.mark.parametrize("settings", [("6,7", (1, 1)), ("h,w", (1, 1), ", strides=[2,2]"), ("h,w", (1, 3))])
def test_convolutions_that_do_not_stall_are_left(settings):
    declines(widen_convolution, convolution(*settings))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [1, 2])
@torch.no_grad()
def test_no_new_size_compiles_a_kernel(rank):
    conv, pool, deconv = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "MaxPool", "ConvTranspose"))
    model = nn.Sequential(conv(8, 32, 3, padding=1), nn.ReLU(), pool(2), conv(32, 32, 1), deconv(32, 8, 2, 2))
    shapes = [(1, 8, *[size] * rank) for size in (16, 64, 256)]
    fast = onnxtrt.convert(model.eval(), torch.randn(shapes[1]), shapes={"input": shapes}, precision="fp16")
    for size in (23, 50, 97, 130, 201):
        want = model(x := torch.randn(1, 8, *[size] * rank))
        x, start = x.cuda(), time.thread_time()  # the host's time, which a shared GPU does not lengthen
        got = fast(x)
        assert time.thread_time() - start < 0.08
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=1e-2 * want.abs().max().item())
