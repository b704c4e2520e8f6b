import ml_dtypes
import numpy as np
import pytest

from onnxtrt.surgery.quantised import blocks, products
from onnxtrt.surgery.quantised.convolutions import expand_integer_conv
from onnxtrt.surgery.quantised.qlinear import expand_qlinear
from tests.graphs import integers, normal
from tests.surgery.contrib.models import single
from tests.surgery.support import assert_declines, assert_fires


def levels(*shape, seed=0):
    return integers(0, 256, *shape, seed=seed, dtype=np.uint8)


CONSTANTS = {
    "xs": np.float32(0.0213),
    "xz": np.uint8(120),
    "ys": np.float32(0.0571),
    "yz": np.uint8(99),
    "w": levels(8, 6),
    "ws": np.abs(normal(6)) / 200,
    "wz": levels(6),
    "one": np.uint8(140),
    "kernel": levels(6, 2, 3, 3),
    "sums": integers(-900, 900, 6, dtype=np.int32),
    "bias": normal(6),
}
ROWS = [{"x": levels(n, 8)} for n in (1, 5)]
IMAGES = [{"x": levels(n, 2, 4, 4)} for n in (1, 2)]


def fires(step, operator, names, feeds, constants=(), **attrs):
    assert_fires(step, single(operator, names, feeds, CONSTANTS | dict(constants), **attrs), *feeds)


@pytest.mark.parametrize(
    ("operator", "names"),
    [("MatMulInteger", "x,w"), ("MatMulInteger", "x,w,xz,wz"), ("QLinearMatMul", "x,xs,xz,w,ws,wz,ys,yz")],
)
def test_integer_products_are_equal(operator, names):
    fires(products.expand_integer_matmul, operator, names, ROWS)


def test_scaled_products_agree():
    step, feeds = products.expand_scaled_matmul, [{"x": normal(2, n, 8)} for n in (1, 4)]
    fires(step, "com.microsoft.MatMulIntegerToFloat", "x,w,xs,ws,xz,wz,bias", ROWS)
    fires(step, "com.microsoft.DynamicQuantizeMatMul", "x,w,ws,wz,bias", feeds)


@pytest.mark.parametrize("result", ["", ",ys,yz"])
def test_qgemm_gives_floats_or_levels(result):
    names, turned = f"x,xs,xz,w,ws,wz,sums{result}", {"w": levels(6, 8)}
    fires(products.expand_quantised_gemm, "com.microsoft.QGemm", names, ROWS, turned, transB=1, alpha=0.5)


def test_quantised_attention_agrees():
    feeds = [{"x": levels(2, 3, 8), "ends": np.int32([3, 2])}]
    weights = {"w": levels(8, 24), "bias": normal(24), "ws": np.float32(0.003)}
    fires(
        products.expand_quantised_attention,
        "com.microsoft.QAttention",
        "x,w,bias,xs,ws,ends,xz,one",
        feeds,
        weights,
        num_heads=2,
    )


@pytest.mark.parametrize(
    ("operator", "names"), [("ConvInteger", "x,kernel,xz,one"), ("QLinearConv", "x,xs,xz,kernel,ws,one,ys,yz,sums")]
)
def test_integer_convolutions_pad_with_the_zero_point(operator, names):
    fires(expand_integer_conv, operator, names, IMAGES, pads=[1, 0, 1, 2], strides=[1, 2])


def test_a_quantised_convolution_may_have_channels_last():
    names = "x,xs,xz,kernel,ws,one,ys,yz"
    fires(expand_integer_conv, "com.microsoft.QLinearConv", names, [{"x": levels(1, 4, 5, 2)}], channels_last=1)


@pytest.mark.parametrize(
    ("operator", "names", "attrs"),
    [
        ("Add", "x,xs,xz,other,ys,one,ys,yz", {}),
        ("Mul", "x,xs,xz,other,xs,one,ys,yz", {}),
        ("Where", "flags,x,xs,xz,other,xs,one,ys,yz", {}),
        ("Concat", "ys,yz,x,xs,xz,x,ys,one", {"axis": 1}),
        ("Sigmoid", "x,xs,xz,fine,none", {}),
        ("LeakyRelu", "x,xs,xz,ys,yz", {"alpha": 0.2}),
        ("Softmax", "x,xs,xz,fine,none", {"axis": 2, "opset": 13}),
        ("Softmax", "x,xs,xz,fine,none", {"axis": 2, "opset": 11}),
        ("AveragePool", "x,xs,xz,ys,yz", {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("GlobalAveragePool", "x,xs,xz,ys,yz", {"channels_last": 1}),
    ],
)
def test_qlinear_operators_give_the_same_levels(operator, names, attrs):
    constants = {"other": levels(4), "flags": levels(4, 4) > 99, "fine": np.float32(1 / 256), "none": np.uint8(0)}
    before = single(f"com.microsoft.QLinear{operator}", names, IMAGES, CONSTANTS | constants, **attrs)
    assert_fires(expand_qlinear, before, *IMAGES)


@pytest.mark.parametrize(("bits", "zero"), [(4, ""), (4, "packed"), (4, "real"), (8, "packed"), (2, "")])
def test_block_weights_are_unpacked(bits, zero):
    weights = {
        "w": levels(6, 3, 2 * bits),
        "ws": normal(18),
        "packed": levels(6 * -(-3 * bits // 8)),
        "real": normal(18) + 8,
    }
    attrs = {"K": 40, "N": 6, "bits": bits, "block_size": 16}
    fires(
        blocks.unpack_matmul_weights,
        "com.microsoft.MatMulNBits",
        f"x,w,ws,{zero},,bias",
        [{"x": normal(2, 40)}],
        weights,
        **attrs,
    )


def test_block_weights_that_are_an_input_are_declined():
    feed = {"x": normal(2, 16), "packed": levels(6, 1, 8)}
    before = single("com.microsoft.MatMulNBits", "x,packed,ws", [feed], CONSTANTS, K=16, N=6, block_size=16)
    assert_declines(blocks.unpack_matmul_weights, before, reason="not a constant")


@pytest.mark.parametrize("zero", ["", ",zeros"])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
def test_a_block_embedding_is_unpacked(dtype, zero):
    packing = 2 if dtype is np.uint8 else 1
    table = {
        "table": levels(5, 32 // packing).astype(dtype),
        "zeros": levels(5, 2 // packing).astype(dtype),
        "ws": normal(5, 2),
    }
    feeds = [{"ids": integers(0, 5, 2, 3)}]
    fires(
        blocks.unpack_embedding,
        "com.microsoft.GatherBlockQuantized",
        f"table,ids,ws{zero}",
        feeds,
        table,
        block_size=16,
    )


def test_a_softmax_counts_a_whole_number_of_steps():
    feed, ranges = {"x": levels(6, 5)}, {"xs": np.float32(0.05), "ys": np.float32(1 / 255.9), "zero": np.uint8(0)}
    before = single("com.microsoft.QLinearSoftmax", "x,xs,zero,ys,zero", [feed], ranges, axis=1, opset=13)
    assert_fires(expand_qlinear, before, feed)


def test_an_average_half_way_between_levels_goes_to_the_even_one():
    feed, ranges = {"x": levels(1, 2, 6, 6)}, {"scale": np.float32(0.25), "zero": np.uint8(31)}
    before = single("com.microsoft.QLinearAveragePool", "x,scale,zero,scale,zero", [feed], ranges, kernel_shape=[2, 2])
    assert_fires(expand_qlinear, before, feed)
