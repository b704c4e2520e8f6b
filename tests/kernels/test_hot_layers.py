"""The kernels for whole layers against plain PyTorch in float64. Without a GPU, Triton's interpreter stands in."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnxtrt.kernels import hot_layers
from onnxtrt.kernels.hot_layers import CUDNN, CUDNN_FUSED, PYTORCH, TRITON, WEIGHT_ORDERS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = pytest.mark.gpu
# Each compiles a kernel of its own, so they are few: window, strides, pads.
WINDOWS = [((7, 7), (1, 1), (3, 3)), ((3, 5), (2, 1), (0, 2)), ((2, 1), (3, 2), (1, 0))]


def halves(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


def assert_convolves(choice, x, weight, bias, relu, strides, pads):
    group = x.shape[1] // weight.shape[1]
    want = F.conv2d(x.double(), weight.double(), None if bias is None else bias.double(), strides, pads, groups=group)
    ordered = weight.permute(WEIGHT_ORDERS[choice]).contiguous()
    got = hot_layers.convolution(x, ordered, bias, choice=choice, group=group, pads=pads, relu=relu, strides=strides)
    torch.testing.assert_close(got.double(), want.relu() if relu else want, rtol=2e-3, atol=2e-2)


@pytest.mark.parametrize("variant", [*range(len(WINDOWS)), pytest.param(0, marks=ON_GPU, id="gpu")])
@settings(max_examples=4, deadline=None)
@given(st.integers(1, 2), st.sampled_from([3, 33, 48]), st.integers(3, 10), st.integers(1, 9))
@example(2, 33, 15, 3)
@example(1, 3, 21, 2)  # several strips of each height
def test_depthwise_in_triton(triton_runs, variant, batch, channels, height, width):
    window, strides, pads = WINDOWS[variant]
    x, weight, bias = halves(batch, channels, height, width), halves(channels, 1, *window), halves(channels)
    assert_convolves(TRITON, x, weight, bias if variant < 2 else None, variant == 1, strides, pads)


@pytest.mark.parametrize("activation, function", [("none", torch.clone), ("relu", F.relu), ("silu", F.silu)])
@settings(max_examples=5, deadline=None)
@given(st.sampled_from([(1, 5), (3, 11), (40, 1)]), st.integers(1, 30), st.integers(2, 23), st.sampled_from([0, 900]))
@example((1, 350), 27, 20, 900)  # more moments than are combined at a time
def test_group_norm(triton_runs, activation, function, grouping, height, width, mean):
    groups, channels = grouping[0], math.prod(grouping)
    x, affine = halves(2, channels, height, width) + halves(2, channels, 1, 1) + mean, halves(2, channels).float()
    got = hot_layers.group_norm(x, affine, choice=TRITON, activation=activation, epsilon=0.1, groups=groups)
    want = function(F.group_norm(x.double(), groups, *affine.double(), 0.1))
    torch.testing.assert_close(got.double(), want, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("choice", [CUDNN, pytest.param(CUDNN_FUSED, marks=ON_GPU)])
@settings(max_examples=6, deadline=None)
@given(st.sampled_from(WINDOWS), st.integers(2, 5), st.integers(1, 4), st.integers(3, 10), st.integers(1, 9))
def test_grouped_convolution(choice, geometry, groups, each, height, width):
    window, strides, pads = geometry
    x, weight = halves(2, groups * each, height, width), halves(2 * groups, each, *window)
    assert_convolves(choice, x, weight, halves(2 * groups), True, strides, pads)


@pytest.mark.parametrize("choice", [PYTORCH, TRITON, pytest.param(CUDNN, marks=ON_GPU)])
@settings(max_examples=6, deadline=None)
@given(st.integers(1, 3), st.integers(2, 70), st.sampled_from([8, 40, 64]), st.booleans(), st.booleans())
@example(1, 128, 8, True, False)
@example(2, 125, 8, False, False)  # whole blocks of keys
def test_attention(triton_runs, choice, repeats, tokens, width, causal, transposed):
    keys = tokens if causal else tokens + 3
    q, k, v = (halves(2, n, heads, width).transpose(1, 2) for n, heads in [(tokens, 2 * repeats), (keys, 2), (keys, 2)])
    scores = 0.2 * q.double() @ k.double().repeat_interleave(repeats, 1).mT
    if causal:
        scores = scores.masked_fill(torch.ones(tokens, tokens, dtype=torch.bool, device=DEVICE).triu(1), -torch.inf)
    got = hot_layers.attention(
        q, k.mT if transposed else k, v, choice=choice, is_causal=causal, scale=0.2, transposed_key=transposed
    )
    want = scores.softmax(-1) @ v.double().repeat_interleave(repeats, 1)
    torch.testing.assert_close(got.double(), want, rtol=2e-3, atol=5e-3)


@settings(max_examples=10, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 19), st.integers(1, 19))
def test_linear_with_a_gelu(leading, inputs, outputs):
    x, weight, bias = halves(*leading, inputs), halves(outputs, inputs), halves(outputs)
    got = hot_layers.linear_gelu(x, weight, bias, choice=hot_layers.CUBLAS)
    expected = F.gelu(F.linear(x.double(), weight.double(), bias.double()), approximate="tanh")
    torch.testing.assert_close(got.double(), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("has_bias, relu", [(False, 0), (True, 0), (True, 1)])
@settings(max_examples=6, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 19), st.integers(1, 19))
def test_linear(has_bias, relu, leading, inputs, outputs):
    x, weight, bias = halves(*leading, 2 * inputs)[..., ::2], halves(outputs, inputs), halves(outputs)
    got = hot_layers.linear(x, weight, bias if has_bias else None, choice=hot_layers.CUBLAS, relu=relu)
    want = F.linear(x.double(), weight.double(), bias.double() * has_bias)
    torch.testing.assert_close(got.double(), want.relu() if relu else want, rtol=2e-3, atol=2e-3)


@settings(max_examples=8, deadline=None)
@given(st.integers(1, 70), st.sampled_from([1, 64, 131]), st.sampled_from([8, 40, 64]), st.booleans(), st.booleans())
def test_attention_with_a_mask(triton_runs, queries, keys, width, by_query, gated):
    q, k, v = (halves(2, n, heads, width).transpose(1, 2) for n, heads in [(queries, 4), (keys, 2), (keys, 2)])
    visible = halves(2, 1, queries if by_query else 1, keys) > 0
    visible[0, :, -1], visible[1, ..., :70] = False, False
    kept = visible.any(-1, keepdim=True) if gated else None
    settings = {"is_causal": 0, "scale": 0.2, "transposed_key": 0, "hidden": -65504.0}
    got = hot_layers.attention(q, k, v, visible, kept, choice=TRITON, **settings)
    scores = torch.where(visible, 0.2 * q.double() @ k.double().repeat_interleave(2, 1).mT, -65504)
    want = scores.softmax(-1) @ v.double().repeat_interleave(2, 1)
    torch.testing.assert_close(got.double(), want * kept if gated else want, rtol=2e-3, atol=5e-3)
