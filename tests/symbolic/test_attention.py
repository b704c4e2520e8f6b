"""Attention under a mask, above all where a query sees no key."""

import math

import pytest
import torch
import torch.nn.functional as F

import onnxtrt
from onnxtrt.surgery import operate, repairs, speed
from tests.exporting.support import check, exported, noise
from tests.surgery.support import operators


def call(length, keys, kind, lead=(2, 4), kv_lead=None):
    """The first query sees nothing."""
    mask = torch.ones(length, keys).tril(-1).bool()
    if kind != "bool":
        hidden = -math.inf if kind == "infinite" else torch.finfo(torch.float32).min
        mask = noise(length, keys, seed=3).masked_fill(~mask, hidden)
    kv_lead = kv_lead or lead
    return noise(*lead, length, 8), noise(*kv_lead, keys, 8, seed=1), noise(*kv_lead, keys, 8, seed=2), mask


@pytest.mark.parametrize("kind", ["bool", "infinite", "lowest"])
def test_a_row_with_every_key_hidden_at_any_length(kind):
    check(F.scaled_dot_product_attention, call(3, 4, kind), call(1, 1, kind), call(5, 7, kind))


@pytest.mark.parametrize("lead", [(), (2,), (2, 1, 3)])
def test_other_ranks(lead):
    check(lambda *x: F.scaled_dot_product_attention(*x, scale=0.7), call(3, 4, "infinite", lead))


def test_grouped_heads():
    calls = [call(length, length, "bool", (batch, 4), (batch, 2)) for batch, length in ((2, 3), (1, 1), (3, 5))]
    check(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), *calls)


def test_the_kernel_for_the_cpu_with_a_mask_and_causal():
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    q, k, v, _ = call(4, 4, "bool")
    left_padding = torch.tensor([-math.inf, -math.inf, 0, 0]).expand(4, 4).clone()
    check(lambda q, k, v, mask: kernel(q, k, v, 0.0, True, attn_mask=mask)[0], (q, k, v, left_padding))


def test_a_nan_among_the_queries_is_not_hidden():
    q, *rest = call(3, 4, "bool")
    q[0, 0, 2, 0] = math.nan
    check(F.scaled_dot_product_attention, (q, *rest))


@pytest.mark.parametrize("as_floats", [False, True])
def test_a_constant_mask_with_no_empty_row_needs_no_test_for_one(as_floats):
    mask = torch.ones(4, 4).tril()
    mask = mask.log() if as_floats else mask.bool()
    net = exported(lambda *x: F.scaled_dot_product_attention(*x, mask), call(4, 4, "bool")[:3]).network
    assert not {"Where", "ReduceMax"} & set(operators(operate(net, [*repairs(), *speed.PASSES]).network))


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_decoder_converted_on_right_padding_takes_left_padding(precision):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.TransformerDecoderLayer(8, 2, 16)
            self.register_buffer("future", torch.ones(5, 5).triu(1).bool())

        def forward(self, x, padding):
            return self.layer(x, x, self.future, tgt_key_padding_mask=padding)

    torch.manual_seed(0)
    model, x, padding = Decoder().eval(), noise(5, 2, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    fast = onnxtrt.convert(model, (x, padding), precision=precision)
    torch.testing.assert_close(fast(x, padding.flip(1)), model(x, padding.flip(1)), atol=0.02, rtol=0)
