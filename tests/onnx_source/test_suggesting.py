import re
import shlex

import numpy as np
import pytest

from onnxtrt import InputError
from onnxtrt.cli.values import parse_shapes, shape_ranges
from onnxtrt.onnx_source import open_onnx
from tests.graphs import normal, proto

DECODER = """(int64[batch,length] input_ids, int64[batch,"past + 1"] attention_mask, {past}) => (float[?,?,?,?] y) {{
    e = Gather(table, input_ids)  u = Unsqueeze(e, one)  all = Concat<axis=2>({names}, u)
    s = Slice(all, start, end, two)  m = Cast<to=1>(attention_mask)  w = Unsqueeze(m, odd)  y = Mul(s, w) }}"""


def suggestion(model, given=None):
    """The ranges that the error's flags give, which must then open the model."""
    with pytest.raises(InputError, match="have no range") as caught:
        open_onnx(model, shapes=given)
    words = shlex.split(re.search(r"(--min-shapes .*), or data", str(caught.value))[1])
    ranges = shape_ranges(*(parse_shapes("", [text]) for text in words[1::2]), {})
    open_onnx(model, shapes=ranges | (given or {}))
    return ranges


def test_an_image_gets_sides_that_its_stride_divides():
    model = proto(
        """(float[n,c,h,w] x) => (float[?,?,?,?] y) {
        a = Conv(x, k)  p = MaxPool<kernel_shape=[128,128], strides=[128,128]>(a)
        u = Resize(p, , s)  y = Add(a, u) }""",
        k=normal(1, 3, 1, 1),
        s=np.float32([1, 1, 128, 128]),
    )
    assert suggestion(model) == {"x": ((1, 3, 128, 128), (4, 3, 256, 256), (8, 3, 640, 640))}


def test_tokens_stay_within_the_table_of_positions():
    model = proto(
        """(int64[n,length] input_ids) => (float[?,?] y) {
        size = Shape<start=1>(input_ids)  p = Slice(positions, zero, size)
        f = Cast<to=1>(input_ids)  y = Add(f, p) }""",
        positions=normal(77),
        zero=np.int64([0]),
    )
    assert suggestion(model) == {"input_ids": ((1, 1), (4, 32), (8, 77))}


def decoder():
    names = [f"past_{layer}" for layer in range(4)]
    text = DECODER.format(past=", ".join(f"float[batch,1,past,2] {name}" for name in names), names="sum")
    text = text.replace("e = Gather", f"sum = Sum({', '.join(names)})  e = Gather")
    axes = {"one": [1], "two": [2], "odd": [1, 3], "start": [0], "end": [2**40]}
    return proto(text, table=normal(100, 2), **{name: np.int64(value) for name, value in axes.items()})


def test_a_decoders_mask_covers_its_past_and_one_layer_stands_for_all():
    ranges = suggestion(decoder())
    assert list(ranges) == ["input_ids", "attention_mask", "past_0"]
    for ids, mask, past in zip(*ranges.values(), strict=True):
        assert mask[1] == ids[1] + past[2]
    assert ranges["past_0"][0][2] == 0 and ranges["input_ids"][2][1] > 1


def test_what_the_user_gave_is_kept():
    ranges = suggestion(decoder(), {"input_ids": ((1, 1), (2, 1), (3, 1))})
    assert "input_ids" not in ranges and [shape[0] for shape in ranges["past_0"]] == [1, 2, 3]


def test_a_size_that_a_weight_fixes_is_found_and_an_odd_name_is_quoted():
    model = proto("(float[n,k] x) => (float[n,2] y) { y = MatMul(x, w) }", w=normal(13, 2))
    model.graph.input[0].name = model.graph.node[0].input[0] = "my input, $x"
    assert suggestion(model) == {"my input, $x": ((1, 13), (4, 13), (8, 13))}


def test_flags_that_do_not_work_are_not_shown():
    model = proto("(float[k] x) => (float[9,11] y) { y = Reshape(x, s) }", s=np.int64([9, 11]))
    with pytest.raises(InputError, match="No shapes were found"):
        open_onnx(model)
