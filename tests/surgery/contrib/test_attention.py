import numpy as np
import pytest

from onnxtrt.surgery.contrib.attention import expand_multi_head_attention, expand_packed_attention
from onnxtrt.surgery.contrib.grouped_attention import expand_grouped_attention
from onnxtrt.surgery.contrib.rotary import expand_rotary_embedding
from tests.graphs import integers, network, normal
from tests.surgery.contrib.models import run, single
from tests.surgery.contrib.test_layers import equals, fires
from tests.surgery.support import assert_declines, assert_fires

SIZES = ((2, 3, 4), (1, 1, 2), (3, 5, 6))  # batch, new tokens, past tokens
PROJECTION = {"w": normal(8, 24) / 3, "b": normal(24)}


def tables(pairs):
    return {"cos": np.cos(normal(16, pairs)), "sin": np.sin(normal(16, pairs))}


def masks(b, s, keys):
    flags = integers(0, 2, b, s, keys, dtype=np.int32)
    flags[..., 0] = 1
    ends = integers(1, keys + 1, b, dtype=np.int32)
    spans = np.concatenate([ends, ends // 2])
    return {"ends": ends, "spans": spans, "keys": flags[:, 0], "pairs": flags, "extra": normal(1, 2, s, keys)}


@pytest.mark.parametrize("mask", ["", "ends", "spans", "keys", "pairs", ",,extra"])
def test_packed_attention_takes_every_kind_of_mask(mask):
    feeds = [{"x": normal(b, s, 8), **masks(b, s, s)} for b, s, _ in SIZES]
    fires(expand_packed_attention, "Attention", f"x,w,b,{mask}", feeds, PROJECTION, num_heads=2)


def test_packed_attention_continues_a_causal_past():
    feeds = [{"x": normal(b, s, 8), "past": normal(2, b, 2, p, 4), **masks(b, s, s + p)} for b, s, p in SIZES]
    options = {"outputs": "y,present", "num_heads": 2, "unidirectional": 1, "scale": 0.3}
    fires(expand_packed_attention, "Attention", "x,w,b,keys,past", feeds, PROJECTION, **options)


def test_values_may_be_wider_than_keys():
    feeds = [{"x": normal(2, 3, 8)}]
    fires(expand_packed_attention, "Attention", "x,w,b", feeds, PROJECTION, num_heads=2, qkv_hidden_sizes=[6, 6, 12])


@pytest.mark.parametrize(
    ("step", "operator", "feature"),
    [
        (expand_packed_attention, "Attention", "past_present_share_buffer"),
        (expand_multi_head_attention, "MultiHeadAttention", "some_later_feature"),
        (expand_grouped_attention, "GroupQueryAttention", "qk_output"),
        (expand_rotary_embedding, "RotaryEmbedding", "is_packed_batching"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_feature_without_a_rewrite_is_declined(step, operator, feature):
    before = single(f"com.microsoft.{operator}", "x,x,x", [{"x": normal(2, 3, 8)}], num_heads=2, **{feature: 1})
    assert_declines(step, before, reason=feature)


@pytest.mark.parametrize("names", ["q,k,v", "q,k,v,b,keys,extra", "q,k,v,,ends", "q,key_heads,value_heads,b"])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_reads_another_sequence(names, unidirectional):
    feeds = [
        {"q": normal(b, s, 8), "k": normal(b, n, 8), "v": normal(b, n, 8, seed=1), **masks(b, s, n)}
        | {"key_heads": normal(b, 2, n, 4), "value_heads": normal(b, 2, n, 4, seed=1)}
        for b, s, n in SIZES
    ]
    options = {"num_heads": 2, "unidirectional": unidirectional}
    fires(expand_multi_head_attention, "MultiHeadAttention", names, feeds, PROJECTION, **options)


def test_multi_head_attention_grows_its_cache():
    feeds = [
        {name: normal(b, s, 8, seed=seed) for seed, name in enumerate("qkv")}
        | {"pk": normal(b, 2, p, 4), "pv": normal(b, 2, p, 4, seed=1)}
        for b, s, p in SIZES
    ]
    options = {"outputs": "y,nk,nv", "num_heads": 2, "unidirectional": 1}
    fires(expand_multi_head_attention, "MultiHeadAttention", "q,k,v,b,,,pk,pv", feeds, PROJECTION, **options)


@pytest.mark.parametrize("names", ["qkv", "q,kv"])
def test_packed_inputs_give_what_separate_ones_do(names):
    packed = normal(2, 5, 2, 3, 4)
    feed = {name: packed[:, :, :, index].reshape(2, 5, 8) for index, name in enumerate("qkv")}
    (want,) = run(single("com.microsoft.MultiHeadAttention", "q,k,v", [feed], num_heads=2), feed)
    feed = {"qkv": packed} if names == "qkv" else {"q": feed["q"], "kv": packed[:, :, :, 1:]}
    equals(
        expand_multi_head_attention, single("com.microsoft.MultiHeadAttention", names, [feed], num_heads=2), feed, want
    )


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("names", "pairs", "attrs"),
    [("flat,each", 4, {}), ("heads,first", 4, {}), ("flat,each", 2, {"num_heads": 2, "rotary_embedding_dim": 4})],
)
def test_features_are_rotated_in_pairs(interleaved, names, pairs, attrs):
    feeds = [
        {"flat": normal(b, s, 16), "heads": normal(b, 2, s, 8), "each": integers(0, 16, b, s), "first": np.int64([p])}
        for b, s, p in SIZES
    ]
    fires(
        expand_rotary_embedding,
        "RotaryEmbedding",
        f"{names},cos,sin",
        feeds,
        tables(pairs),
        interleaved=interleaved,
        **attrs,
    )


@pytest.mark.parametrize(
    ("count", "room", "lengths"),
    [(4, 0, [4, 4]), (4, 0, [4, 2]), (1, 5, [6, 3]), (3, 4, [7]), (1, 9, [4, 6])],
    ids=["prompt", "padded prompt", "next token", "next prompt", "roomy cache"],
)
@pytest.mark.parametrize(
    ("names", "attrs"),
    [
        ("q,k,v,pk,pv,last,total", {}),
        ("qkv,,,pk,pv,last,total,cos,sin", {"do_rotary": 1, "local_window_size": 3, "softcap": 2.0}),
    ],
    ids=["plain", "packed"],
)
def test_grouped_attention_follows_each_length(count, room, lengths, names, attrs):
    b = len(lengths)
    feed = {
        name: normal(b, count, width, seed=seed)
        for seed, (name, width) in enumerate({"q": 64, "k": 32, "v": 32, "qkv": 128}.items())
    }
    feed |= {"pk": normal(b, 2, room, 16), "pv": normal(b, 2, room, 16, seed=1), "last": np.int32(lengths) - 1}
    constants = {"total": np.int32(max(lengths)), **tables(8)}
    options = {"outputs": "y,nk,nv", "num_heads": 4, "kv_num_heads": 2, **attrs}
    fires(expand_grouped_attention, "GroupQueryAttention", names, [feed], constants, **options)


def test_grouped_attention_takes_its_lengths_from_a_mask_of_any_size():
    text = """(float[b,s,128] x, float[b,2,p,16] pk, float[b,2,p,16] pv, int32[b,t] mask)
        => (float[b,s,64] y, float[b,2,t,16] nk, float[b,2,t,16] nv) {
        lengths = ReduceSum<keepdims=0>(mask, axes) last = Sub(lengths, one)
        size = Shape(mask) width = Gather(size, one) total = Cast<to=6>(width)
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1, rotary_interleaved=1>(
            x, , , pk, pv, last, total, cos, sin) }"""
    feeds = [
        {"x": normal(b, s, 128), "pk": normal(b, 2, p, 16), "pv": normal(b, 2, p, 16, seed=1)}
        | {"mask": np.ones((b, s + p), np.int32)}
        for b, s, p in ((2, 1, 3), (1, 4, 0), (1, 1, 0), (2, 1, 7))
    ]
    assert_fires(expand_grouped_attention, network(text, axes=np.int64([1]), one=np.int32(1), **tables(8)), *feeds)
