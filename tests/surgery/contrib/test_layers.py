import numpy as np
import pytest

from onnxtrt.surgery import operate
from onnxtrt.surgery.contrib import activations, layers, norms
from onnxtrt.surgery.contrib.early_forms import use_standard_operator
from tests.graphs import integers, network, normal
from tests.surgery.contrib.models import run, single
from tests.surgery.support import apply, assert_builds, assert_declines, assert_fires, operators

TOKENS = [{"x": normal(b, s, 8), "skip": normal(b, s, 8, seed=1)} for b, s in ((2, 3), (1, 1), (3, 5))]
VECTORS = {name: normal(8, seed=seed) for seed, name in enumerate(("gamma", "beta", "bias"))}


def fires(step, operator, names, feeds, constants=(), **options):
    feeds = [{name: value for name, value in feed.items() if name in names.split(",")} for feed in feeds]
    return assert_fires(step, single(f"com.microsoft.{operator}", names, feeds, constants, **options), *feeds)


def equals(step, before, feed, *wanted):
    """For the operators that ONNX Runtime has only for the GPU."""
    for got, want in zip(run(assert_builds(apply(step, before).network, [feed]), feed), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("operator", "names"),
    [("Gelu", "x"), ("BiasGelu", "x,bias"), ("FastGelu", "x"), ("FastGelu", "x,bias"), ("QuickGelu", "x")],
)
def test_each_gelu_keeps_its_curve(operator, names):
    fires(activations.expand_gelu, operator, names, TOKENS, VECTORS)


def test_the_standard_gelu_is_left_alone():
    assert_declines(activations.expand_gelu, single("Gelu", "x", TOKENS))


def test_a_gated_gelu_splits_after_its_bias():
    feed = TOKENS[0]
    value, gate = np.split(feed["x"] + VECTORS["bias"], 2, -1)
    (curve,) = run(single("Gelu", "x", [{"x": gate}]), {"x": gate})
    equals(
        activations.expand_gelu, single("com.microsoft.BiasSplitGelu", "x,bias", [feed], VECTORS), feed, value * curve
    )


def test_a_gelu_may_follow_a_product():
    feed, weights = TOKENS[0], {"w": normal(8, 8), **VECTORS}
    hidden = {"x": feed["x"] @ weights["w"]}
    (want,) = run(single("com.microsoft.FastGelu", "x,bias", [hidden], VECTORS), hidden)
    equals(activations.expand_gelu, single("com.microsoft.GemmFastGelu", "x,w,bias", [feed], weights), feed, want)


def test_bias_add_sums_three_tensors():
    feed = TOKENS[0]
    before = single("com.microsoft.BiasAdd", "x,bias,skip", [feed], VECTORS)
    equals(activations.expand_bias_add, before, feed, feed["x"] + VECTORS["bias"] + feed["skip"])


@pytest.mark.parametrize(
    ("activation", "values"), [("Relu", None), ("LeakyRelu", [0.3]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])]
)
def test_a_fused_convolution_adds_before_its_activation(activation, values):
    feeds = [{"x": normal(n, 2, 5, 5), "z": normal(n, 3, 5, 5)} for n in (1, 2)]
    weights = {"w": normal(3, 2, 3, 3), "b": normal(3)}
    attrs = {"activation": activation, "activation_params": values, "pads": [1] * 4}
    fires(layers.expand_fused_conv, "FusedConv", "x,w,b,z", feeds, weights, **attrs)


def test_a_channels_last_convolution_has_its_weights_so_too():
    x, w = normal(1, 2, 5, 6), normal(3, 2, 3, 2)
    (want,) = run(single("Conv", "x,w", [{"x": x}], {"w": w}), {"x": x})
    feed = {"x": np.moveaxis(x, 1, -1)}
    before = single("com.microsoft.NhwcConv", "x,w", [feed], {"w": np.moveaxis(w, 1, -1)})
    equals(layers.expand_fused_conv, before, feed, np.moveaxis(want, 1, -1))


def test_a_fused_gemm_keeps_its_two_alphas_apart():
    attrs = {"activation": "LeakyRelu", "activation_alpha": 0.2, "alpha": 0.5, "transB": 1}
    fires(
        layers.expand_fused_gemm,
        "FusedGemm",
        "x,w,bias",
        [{"x": normal(3, 4)}],
        {"w": normal(8, 4), **VECTORS},
        **attrs,
    )


def test_an_unknown_activation_is_declined():
    before = single("com.microsoft.FusedGemm", "x,x", [{"x": normal(3, 3)}], activation="ScaledTanh")
    assert_declines(layers.expand_fused_gemm, before, reason="activation ScaledTanh")


@pytest.mark.parametrize("flags", ["", "transA", "transB transBatchA", "transA transBatchA transBatchB"])
def test_a_fused_matmul_transposes_as_it_is_told(flags):
    feeds = [{"a": normal(3, 3, 3, 3), "b": normal(3, 3, 3, 3, seed=1)}]
    fires(layers.expand_fused_matmul, "FusedMatMul", "a,b", feeds, alpha=0.25, **dict.fromkeys(flags.split(), 1))


@pytest.mark.parametrize(
    ("operator", "names"),
    [
        ("SkipLayerNormalization", "x,skip,gamma"),
        ("SkipLayerNormalization", "x,skip,gamma,beta,bias"),
        ("SkipSimplifiedLayerNormalization", "x,skip,gamma,bias"),
    ],
)
def test_a_skip_norm_also_gives_its_sum(operator, names):
    fires(norms.expand_skip_norm, operator, names, TOKENS, VECTORS, outputs="y,,,sum", epsilon=0.1)


def test_a_skip_norm_whose_mean_is_used_is_declined():
    before = single("com.microsoft.SkipLayerNormalization", "x,skip,gamma", TOKENS, VECTORS, outputs="y,mean")
    assert_declines(norms.expand_skip_norm, before, reason="optional output 'mean'")


@pytest.mark.parametrize(("axis", "shape"), [(-1, (8,)), (1, (3, 8))])
def test_the_simplified_norm_covers_the_trailing_axes(axis, shape):
    feed = {"x": normal(2, 3, 8)}
    before = single("SimplifiedLayerNormalization", "x,w", [feed], {"w": normal(*shape)}, version=14, axis=axis)
    assert_fires(norms.expand_simplified_norm, before, feed)


@pytest.mark.parametrize(
    "names", ["ids,kinds,words,places,segments,gamma,beta,mask", "ids,,words,places,,gamma,beta,,at"]
)
def test_embeddings_are_summed_and_the_mask_counted(names):
    limits = {"ids": 9, "kinds": 2, "mask": 2, "at": 6}
    feeds = [
        {name: integers(0, top, b, s, dtype=np.int32) for name, top in limits.items()} for b, s in ((2, 3), (1, 6))
    ]
    tables = {"words": normal(9, 8), "places": normal(6, 8), "segments": normal(2, 8), **VECTORS}
    fires(norms.expand_embedding_norm, "EmbedLayerNormalization", names, feeds, tables, outputs="y,count,sum")


@pytest.mark.parametrize("skip", [False, True])
def test_group_norm_takes_channels_last(skip):
    feed = {"x": normal(2, 3, 4, 8), "skip": normal(2, 8)}
    total = feed["x"] + skip * (feed["skip"][:, None, None] + VECTORS["bias"])
    groups = total.reshape(2, 12, 2, 4)
    groups = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    y = groups.reshape(total.shape) * VECTORS["gamma"] + VECTORS["beta"]
    operator, names = ("SkipGroupNorm", "x,gamma,beta,skip,bias") if skip else ("GroupNorm", "x,gamma,beta")
    before = single(f"com.microsoft.{operator}", names, [feed], VECTORS, groups=2, activation=1)
    equals(norms.expand_group_norm, before, feed, y / (1 + np.exp(-y)))


@pytest.mark.parametrize(
    ("operator", "names", "attrs"),
    [
        ("Trilu", "x", {"upper": 0}),
        ("ExpandDims", "x,axis", {}),
        ("GatherND", "x,at", {}),
        ("GridSample", "x,grid", {"mode": "bilinear"}),
        ("Range", "first,last", {}),
    ],
)
def test_early_forms_become_standard_operators(operator, names, attrs):
    feed = {"x": normal(1, 2, 4, 4), "grid": normal(1, 3, 3, 2)}
    constants = {"axis": np.int32(-1), "at": np.int32([[0, 1]]), "first": np.int32(2), "last": np.int32([7])}
    after = fires(use_standard_operator, operator, names, [feed], constants, **attrs)
    assert not any(node.domain for node in after.nodes)


def test_a_deep_model_is_expanded_in_one_go():
    layer = """g{0} = com.microsoft.QuickGelu(h{0}) r{0} = Relu(g{0}) n{0} = SimplifiedLayerNormalization(r{0}, gamma)
        h{1} = com.microsoft.FusedMatMul<transA=1>(n{0}, x)"""
    nodes = " ".join(layer.format(index, index + 1) for index in range(20))
    outcome = operate(network(f"(float[8,8] h0, float[8,8] x) => (float[8,8] h20) {{ {nodes} }}", **VECTORS))
    assert operators(outcome.network).count("MatMul") == operators(outcome.network).count("Sqrt") == 20
    assert not outcome.declined
