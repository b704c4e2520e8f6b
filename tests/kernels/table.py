"""Nodes and their inputs, which each kernel must compute as ONNX Runtime does."""

import numpy as np
from onnx import helper

from tests.graphs import integers, normal

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3, 30, -30, 100], np.float32)
FINITE = SPECIAL[3:]
IMAGE, CUBE, EMPTY = normal(2, 4, 7, 6), normal(3, 4, 5), normal(2, 0, 3)
SIGNED, DIVISORS = np.array([7, -7, 7, -7, 0, 2**60 + 1]), np.array([2, 2, -2, -2, 3, 3])
LARGEST = 2**63 - 1


def case(operator, *inputs, opset=20, outputs=1, **attributes):
    """Python floats become float32, and None is an omitted input."""
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    arrays = [
        array.astype(np.float32)
        if array is not None and array.dtype == float and not isinstance(x, np.ndarray)
        else array
        for x, array in zip(inputs, arrays, strict=True)
    ]
    names = ["" if array is None else f"x{index}" for index, array in enumerate(arrays)]
    return helper.make_node(operator, names, [f"y{index}" for index in range(outputs)], **attributes), opset, arrays


def elementwise():
    for name in (  # noqa: SIM905
        "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor HardSigmoid Identity IsInf IsNaN Clip"
        " LeakyRelu Log Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"
        " ThresholdedRelu"
    ).split():
        yield case(name, SPECIAL)
    for name in ("Celu", "Gelu", "HardSwish", "Mish"):
        yield case(name, FINITE)
    yield case("Gelu", FINITE, approximate="tanh")
    for name in "Add Sub Mul Div Pow Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual".split():  # noqa: SIM905
        yield case(name, SPECIAL[:, None], SPECIAL)
    for name in ("Div", "Mod", "Max", "Mul", "BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        yield case(name, SIGNED, DIVISORS)
    for name in ("And", "Or", "Xor"):
        yield case(name, [[True], [False]], [True, False])
    yield case("Mod", SIGNED[:5], DIVISORS[:5], fmod=1)
    yield case("Mod", SPECIAL[:, None], SPECIAL, fmod=1)
    yield case("Pow", [2, -3, 5], [3, 3, 0])
    yield case("Pow", [2, 9], 0.5)
    yield case("Pow", FINITE, 3)
    yield case("PRelu", IMAGE, normal(4, 1, 1))
    yield case("Clip", SPECIAL, 2.0, 1.0)
    yield case("Clip", SIGNED, None, 3)
    yield case("Clip", SPECIAL, min=0.0, opset=10)
    yield case("Where", [[True], [False]], SPECIAL, 1.0)
    for to in (6, 7, 9, 10):
        yield case("Cast", SPECIAL, to=to)
    yield case("Cast", SIGNED, to=6)
    yield case("CastLike", SIGNED, 1.0)


def layout():
    yield case("Reshape", CUBE, [0, -1])
    yield case("Reshape", EMPTY, [0, 7], allowzero=1)
    yield case("Flatten", CUBE, axis=-1)
    yield case("Flatten", EMPTY, axis=0)
    yield case("Squeeze", normal(1, 3, 1), [-1])
    yield case("Squeeze", normal(1, 3, 1))
    yield case("Unsqueeze", CUBE, [-1, 0])
    yield case("Unsqueeze", CUBE, axes=[1], opset=11)
    yield case("Transpose", CUBE)
    yield case("Expand", normal(3, 1), [2, 1, 4])
    yield case("Tile", CUBE, [2, 0, 1])
    yield case("Concat", EMPTY, normal(2, 2, 3), axis=-2)
    yield case("Split", CUBE, outputs=3, axis=-1, num_outputs=3)
    yield case("Split", CUBE, [0, 4], outputs=2, axis=1)
    yield case("Shape", CUBE, start=-2)
    yield case("Size", EMPTY)
    yield case("Trilu", CUBE, -1, upper=0)
    yield case("ConstantOfShape", [2, 0])
    for form in ({"value_int": 0}, {"value_ints": [LARGEST, -1]}, {"value_float": 0.0}, {"value_floats": [0.5, 2.0]}):
        yield case("Constant", **form)
    yield case("Range", 9, -2, -3)
    yield case("Range", 3, 0, 1)
    yield case("Range", 0.0, 300.0, 0.1)
    for start, end, step in (
        (1, LARGEST, 2),
        (-1, -LARGEST, -1),
        (-1, LARGEST, -2),
        (-9, -20, -1),
        (9, 1, -3),
        (3, 1, 1),
        (1, 3, -1),
        (0, 5, LARGEST),
    ):
        yield case("Slice", CUBE, [start], [end], [-1], [step])
    yield case("Slice", EMPTY, [-1], [-LARGEST], [1], [-1])
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield case("Pad", CUBE, [0, 2, 1, 0, 1, 3], mode=mode)
        yield case("Pad", CUBE, [-1, 2], None, [-1], mode=mode)
    yield case("Pad", SIGNED, [1, 0], 2**60 + 1)
    yield case("DepthToSpace", normal(1, 8, 2, 3), blocksize=2)
    yield case("DepthToSpace", normal(1, 8, 2, 3), blocksize=2, mode="CRD")
    yield case("SpaceToDepth", normal(1, 3, 4, 6), blocksize=2)


def reductions():
    for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split():  # noqa: SIM905
        yield case(f"Reduce{name}", abs(CUBE), [0, -1], keepdims=0)
        yield case(f"Reduce{name}", abs(CUBE))
    for name in ("Max", "Min", "Sum", "Prod"):
        yield case(f"Reduce{name}", EMPTY, [1])
    for name in ("Max", "Mean", "Sum"):
        yield case(f"Reduce{name}", integers(-9, 9, 5, 3, dtype=np.int32), [1])
    yield case("ReduceSum", CUBE, noop_with_empty_axes=1)
    yield case("ReduceMean", CUBE, axes=[1], opset=13)
    ties = integers(0, 3, 4, 40).astype(np.float32)
    for last in (0, 1):
        yield case("ArgMax", ties, axis=1, select_last_index=last)
        yield case("ArgMin", ties, keepdims=0, select_last_index=last)
        yield case("TopK", ties, [25], outputs=2, largest=last)
        yield case("CumSum", CUBE, -1, exclusive=1, reverse=last)
    yield case("CumSum", integers(0, 9, 5, dtype=np.int32), 0)
    for name in ("Softmax", "LogSoftmax"):
        yield case(name, CUBE, axis=1)
        yield case(name, CUBE, opset=11)
    yield case("Softmax", [[-np.inf, -np.inf], [-np.inf, 0.0]])


def layers():
    yield case("MatMul", CUBE, normal(5))
    yield case("MatMul", normal(2, 0), normal(0, 3))
    yield case("Gemm", normal(4, 3), normal(5, 4), normal(5), transA=1, transB=1, alpha=0.5, beta=2.0)
    yield case("Gemm", normal(3, 4), normal(4, 5), alpha=0.5)
    yield case("Einsum", CUBE, normal(3, 5, 2), equation="...ij, ...jk -> ...ki")
    yield case("Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, pads=[1, 0, 2, 1], dilations=[2, 1])
    yield case("Conv", CUBE, normal(2, 4, 2), strides=[2], auto_pad="SAME_LOWER")
    yield case("ConvTranspose", IMAGE, normal(4, 3, 3, 3), normal(3), strides=[2, 3], output_padding=[1, 2])
    yield case("ConvTranspose", IMAGE, normal(4, 1, 3, 3), group=2, pads=[1, 0, 2, 1], strides=[2, 2])
    for window in (
        {"pads": [1, 0, 1, 2]},
        {"pads": [1, 1, 1, 1], "ceil_mode": 1, "strides": [2, 2]},
        {"pads": [2, 2, 2, 2], "ceil_mode": 1, "strides": [3, 4]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    ):
        yield case("MaxPool", IMAGE, kernel_shape=[3, 3], **window)
        for included in (0, 1):
            yield case("AveragePool", IMAGE, kernel_shape=[3, 3], count_include_pad=included, **window)
    yield case("MaxPool", CUBE, kernel_shape=[2], dilations=[2])
    yield case("GlobalAveragePool", IMAGE)
    yield case("GlobalMaxPool", CUBE)
    scale, bias = normal(4), normal(4, seed=1)
    yield case("BatchNormalization", IMAGE, scale, bias, scale, abs(bias))
    yield case("InstanceNormalization", IMAGE, scale, bias)
    yield case("GroupNormalization", IMAGE, scale, bias, num_groups=2, opset=21)
    yield case("LayerNormalization", CUBE, normal(5), normal(5, seed=1))
    yield case("LayerNormalization", CUBE, normal(4, 5), axis=1, epsilon=0.1)
    yield case("RMSNormalization", CUBE, normal(5), opset=23)
    yield case("LpNormalization", [[0.0, 0.0], [3.0, -4.0]])


def resampling():
    for coordinates in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"):
        form = {"coordinate_transformation_mode": coordinates}
        for mode in ("nearest", "linear", "cubic"):
            yield case("Resize", IMAGE, None, [1.0, 1.0, 1.7, 0.6], mode=mode, **form)
            yield case("Resize", IMAGE, None, None, [2, 4, 1, 14], mode=mode, **form)
        for rounding in ("floor", "ceil", "round_prefer_ceil", "round_prefer_floor"):
            yield case("Resize", IMAGE, None, None, [21, 4], axes=[2, 3], nearest_mode=rounding, **form)
    for padding in ("zeros", "border", "reflection"):
        yield case("GridSample", IMAGE, normal(2, 3, 5, 2), padding_mode=padding)
        yield case("GridSample", IMAGE, normal(2, 3, 5, 2), padding_mode=padding, mode="nearest", align_corners=1)


def attention():
    q, k, v = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 8, seed=1)
    seen = integers(0, 2, 3, 5) > 0
    seen[1] = False
    yield case("Attention", q, k, v, opset=23, is_causal=1)
    yield case("Attention", q, k, v, seen, opset=23)
    yield case("Attention", q, k, v, np.where(seen, 0, -np.inf).astype(np.float32), opset=23)
    yield case("Attention", q, k, v, normal(2, 1, 3, 5), opset=23, scale=0.2, softcap=2.0)
    yield case("Attention", q, k[:, :, :3], v[:, :, :3], None, v, k, opset=23, outputs=3, is_causal=1)
    yield case("Attention", normal(2, 3, 16), normal(2, 5, 8), normal(2, 5, 8), opset=23, q_num_heads=4, kv_num_heads=2)
    yield case("RotaryEmbedding", q, normal(9, 4), normal(9, 4, seed=1), integers(0, 9, 2, 3), opset=23)
    tables = normal(2, 3, 2), normal(2, 3, 2, seed=1)
    yield case(
        "RotaryEmbedding", normal(2, 3, 16), *tables, opset=23, num_heads=2, interleaved=1, rotary_embedding_dim=4
    )


def indexing():
    yield case("Gather", CUBE, integers(-4, 4, 2, 3, dtype=np.int32), axis=-2)
    yield case("Gather", SIGNED, -1)
    yield case("Gather", CUBE, integers(0, 1, 0), axis=-1)
    yield case("GatherElements", CUBE, integers(-4, 4, 2, 6, 5), axis=1)
    yield case("GatherND", CUBE, integers(-3, 3, 6, 2))
    yield case("GatherND", CUBE, integers(-4, 4, 3, 2, 1), batch_dims=1)
    for reduction in ("none", "add", "mul", "max", "min"):
        yield case("ScatterElements", CUBE, integers(-4, 4, 2, 9, 5), normal(2, 9, 5), axis=1, reduction=reduction)
        yield case("ScatterElements", SIGNED, [0, 0, -2], [3, -9, 4], reduction=reduction)
        yield case("ScatterND", CUBE, integers(-3, 3, 20, 2), normal(20, 5), reduction=reduction)
        yield case("ScatterND", CUBE, integers(0, 1, 0, 1), normal(0, 4, 5), reduction=reduction)
    yield case("ScatterElements", [False, False, True], [0, 0, 2], [True, True, False], reduction="add")


def selection():
    ties = integers(0, 3, 9, 2)
    for x in (ties > 0, SPECIAL, EMPTY, np.float32(2)):
        yield case("NonZero", x)
    yield case("Compress", CUBE, [True, False, True], axis=-1)
    yield case("Compress", SIGNED, [False] * 6)
    yield case("Compress", CUBE, [False, True, True])
    yield case("Unique", ties)
    yield case("Unique", normal(0), outputs=4)
    for in_order in (0, 1):
        yield case("Unique", ties, outputs=4, sorted=in_order)
        yield case("Unique", ties.T.astype(np.float32), outputs=4, sorted=in_order, axis=-1)


def detection():
    boxes, scores = normal(2, 700, 4), normal(2, 20, 700).round(1)
    for images, classes in ((1, 1), (2, 20)):
        crowd = boxes[:images], scores[:images, :classes]
        yield case("NonMaxSuppression", *crowd, [LARGEST], [0.3])
        yield case("NonMaxSuppression", *crowd, [7], [0.1], [0.5])
        yield case("NonMaxSuppression", *crowd, [7], [0.1], [99.0])
        yield case("NonMaxSuppression", abs(crowd[0]), crowd[1], 300, 0.5, -1.0, center_point_box=1)
        yield case("NonMaxSuppression", crowd[0].round(), crowd[1], [50], [0.5])
    yield case("NonMaxSuppression", boxes, scores)
    yield case("NonMaxSuppression", boxes[:, :0], scores[..., :0], [3])
    rois = [[0.5, 1.0, 4.0, 5.5], [-3.0, 2.0, 9.0, 2.2], [1.0, 1.0, 1.0, 1.0], [4.0, 5.0, 1.0, 2.0]]
    for ratio in (0, 2):
        for mode in ("half_pixel", "output_half_pixel"):
            form = {"coordinate_transformation_mode": mode, "sampling_ratio": ratio, "spatial_scale": 0.9}
            yield case("RoiAlign", IMAGE, rois, [1, 0, 1, 0], output_height=2, output_width=3, **form)
    yield case("RoiAlign", IMAGE, rois, [1, 0, 1, 0], opset=13)
    yield case("RoiAlign", IMAGE, normal(0, 4), integers(0, 1, 0))
    yield case("DeformConv", IMAGE, normal(2, 2, 2, 2), normal(2, 16, 6, 5), normal(2), group=2, offset_group=2)
    yield case("DeformConv", IMAGE, normal(3, 4, 2, 2), normal(2, 8, 7, 7), None, normal(2, 4, 7, 7), pads=[1, 2, 0, 0])


def transforms():
    real, pairs = normal(2, 8, 4, 1), normal(2, 8, 4, 2)
    yield case("DFT", real, onesided=1)
    yield case("DFT", pairs, 16, 1)
    yield case("DFT", real, 4, inverse=1, opset=17)
    yield case("DFT", pairs, inverse=1, axis=2, opset=17)
    yield case("STFT", normal(2, 40, 1), 3, normal(8))
    yield case("STFT", normal(1, 40, 2), 5, None, 8, onesided=0)
    yield case("Det", normal(3, 5, 5))


FAMILIES = elementwise, layout, reductions, layers, resampling, attention, indexing, selection, detection, transforms
CASES = [item for family in FAMILIES for item in family()]
