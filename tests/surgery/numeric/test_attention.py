import numpy as np
import onnx.parser
import pytest

from onnxtrt.precision import choose, lower
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery.numeric.attention import (
    expand_misread_attention,
    expand_refused_attention,
    expand_refused_rotary_embedding,
)
from tests.graphs import from_proto, integers, network, normal
from tests.precision.support import build
from tests.surgery.one_node import Fixed, needs_opset, normals, one_node
from tests.surgery.support import apply, assert_builds, assert_declines, assert_fires, operators

Q = normals((1, 4, 1, 8), (2, 4, 3, 8))
K, V = normals((1, 2, 2, 8), (2, 2, 5, 8), seed=1), normals((1, 2, 2, 6), (2, 2, 5, 6), seed=2)


def test_self_attention_is_only_the_pattern_that_tensorrt_fuses():
    graph = network("(float[1,2,4,8] x) => (y) { y = Attention(x, x, x) }", opset=23)
    after = assert_fires(expand_misread_attention, graph, {"x": normal(1, 2, 4, 8)})
    assert operators(after) == ["Transpose", "Mul", "Mul", "MatMul", "Softmax", "MatMul"]


@pytest.mark.parametrize("options", [{"is_causal": 1}, {"softcap": 1.5, "scale": 0.7}, {"softmax_precision": 1}])
def test_grouped_heads_on_any_lengths(options):
    assert_fires(expand_misread_attention, *one_node("Attention", Q, K, V, opset=23, **options))


def test_packed_heads_with_a_cache():
    q, k, v = (normals((1, 1, width), (2, 3, width), seed=width) for width in (32, 16, 12))
    options = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1}
    assert_fires(expand_misread_attention, *one_node("Attention", q, k, v, None, K, V, outputs=3, opset=23, **options))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_each_stage_of_the_scores_can_be_an_output(stage):
    inputs = Q[1], K[1], V[1], normal(3, 10), K[1] * 2, V[1] * 2
    options = {"softcap": 2.0, "qk_matmul_output_mode": stage}
    assert_fires(expand_misread_attention, *one_node("Attention", *inputs, outputs=4, opset=23, **options))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("as_floats", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(as_floats, causal):
    mask = np.array([[0, 0, 1, 1, 0], [0] * 5, [0, 1, 0, 0, 1]], bool)
    mask = np.where(mask, normal(3, 5), -np.inf).astype(np.float32) if as_floats else mask
    graph, feed = one_node("Attention", Q[1], K[1], V[1], mask, opset=23, is_causal=causal)
    result = Reference(assert_fires(expand_misread_attention, graph, feed)).run(feed)["out0"]
    assert result.any((0, 1, 3)).tolist() == [not causal, False, True]


@pytest.mark.parametrize("as_floats", [False, True])
def test_masked_attention_keeps_the_flash_kernel(as_floats):
    mask = np.tri(128, k=-1, dtype=bool)
    mask = np.where(mask, 0, -np.inf).astype(np.float32) if as_floats else mask
    graph, feed = one_node("Attention", *(normal(2, 2, 128, 32, seed=seed) for seed in range(3)), mask, opset=23)
    after = apply(expand_misread_attention, graph, faults=()).network
    assert b"_gemm_mha_v2" in build(lower(after, choose(after, "fp16", [feed]))).data


@pytest.mark.parametrize("mask", [None, normal(3, 5)], ids=["no mask", "mask"])
def test_causal_masking_ends_at_each_row_s_own_length(mask):
    inputs = Q[1], K[1], V[1], mask, None, None, np.int64([4, 3])
    assert_fires(expand_misread_attention, *one_node("Attention", *inputs, opset=24, is_causal=1))


@needs_opset(25)
def test_a_sliding_window():
    assert_fires(
        expand_misread_attention, *one_node("Attention", Q, K, V, opset=25, left_window_size=1, right_window_size=1)
    )


@pytest.mark.parametrize("causal", [0, 1])
def test_plain_attention_stays_until_it_is_refused(causal):
    graph, feed = one_node("Attention", *(normal(1, 2, 4, 8, seed=n) for n in range(3)), opset=23, is_causal=causal)
    assert_declines(expand_misread_attention, graph)
    assert "Attention" not in operators(assert_fires(expand_refused_attention, graph, feed))


def test_attention_of_an_unknown_rank_is_declined():
    graph = network("(float[4] x) => (y) { t = my.Op(x)  y = Attention(t, t, t) }", opset=23)
    assert_declines(expand_misread_attention, graph, reason="rank")


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [8, 4])
def test_rotary_embedding_by_position(turned, interleaved):
    tables = Fixed(normal(9, turned // 2)), Fixed(normal(9, turned // 2, seed=1))
    positions = [integers(0, 9, 1, 1), integers(0, 9, 2, 3)]
    options = {"interleaved": interleaved, "rotary_embedding_dim": turned % 8}
    assert_fires(
        expand_refused_rotary_embedding, *one_node("RotaryEmbedding", Q, *tables, positions, opset=23, **options)
    )


def test_rotary_embedding_of_packed_heads():
    case = one_node(
        "RotaryEmbedding", normal(2, 3, 16), normal(2, 3, 4), normal(2, 3, 4, seed=1), opset=23, num_heads=2
    )
    assert_fires(expand_refused_rotary_embedding, *case)


@pytest.mark.parametrize("mask", [normal(3, 4), normal(3, 4) > -0.5], ids=["float", "bool"])
def test_keys_beyond_the_end_of_a_short_mask_are_hidden(mask):
    case = one_node("Attention", Q[1], K[1], V[1], mask, opset=24)
    shortened = one_node("Attention", Q[1], K[1][:, :, :4], V[1][:, :, :4], mask, opset=24)
    after = assert_builds(apply(expand_misread_attention, case[0]).network, case[1:])
    want, got = Reference(shortened[0]).run(shortened[1]), Reference(after).run(case[1])
    np.testing.assert_allclose(got["out0"], want["out0"], atol=1e-5)


def test_causal_attention_from_a_local_function_is_expanded():
    text = """
        <ir_version: 10, opset_import: ["": 23, "my": 1]>
        net (float[1,2,4,8] x) => (float[1,2,4,8] y) { y = my.Layer(x) }
        <domain: "my", opset_import: ["": 23]>
        Layer (x) => (y) { y = Attention<is_causal=1>(x, x, x) }
    """
    graph = from_proto(onnx.parser.parse_model(text))
    assert "Attention" not in operators(assert_fires(expand_misread_attention, graph, {"x": normal(1, 2, 4, 8)}))
