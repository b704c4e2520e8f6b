import numpy as np
import pytest

from onnxtrt.core.network import Origin
from onnxtrt.surgery.structure import batch_norm, forms, padding
from tests.graphs import network, normal
from tests.surgery.structure.common import declared_shape, ints
from tests.surgery.support import assert_declines, assert_fires, operators


def feeds(*shapes):
    return [{"x": normal(*shape)} for shape in shapes]


@pytest.mark.parametrize("inputs", ["x", "x, none"])
def test_squeeze_gets_axes_if_no_size_is_only_sometimes_one(inputs):
    before = network(f"(float[n,1,m] x) => (y) {{ y = Squeeze({inputs}) }}", none=ints())
    assert declared_shape(assert_fires(forms.name_squeeze_axes, before, *feeds((2, 1, 1), (5, 1, 1))), "y") == ["n"]
    assert_declines(forms.name_squeeze_axes, before, *feeds((1, 1, 3), (5, 1, 3)), reason="rank of its result varies")


def test_a_slice_of_the_leading_axes_gets_axes():
    text = "(float[n,4] x) => (y) { y = Slice(x, a, b) }"
    assert_fires(forms.name_slice_axes, network(text, a=ints(1), b=ints(9)), *feeds((2, 4), (5, 4)))
    assert_declines(forms.name_slice_axes, network(text, a=ints(1, 1), b=ints(9, 9)))


def test_range_takes_vectors_of_one_element():
    text = "(float[n] x) => (y) { s = Shape(x) y = Range(a, s, b) }"
    after = assert_fires(forms.make_range_inputs_scalar, network(text, a=np.int64(0), b=np.int64(1)), *feeds((3,)))
    assert declared_shape(after, "y") == ["n"]
    assert_declines(forms.make_range_inputs_scalar, after)


def test_concat_loses_its_empty_operands():
    text = "(float[n,4] x) => (y) { y = Concat<axis=0>(k, x, x) }"
    assert_fires(forms.drop_empty_operands, network(text, k=normal(0, 4)), *feeds((2, 4)))
    assert_declines(forms.drop_empty_operands, network(text, k=normal(1, 4)))


@pytest.mark.parametrize(("node", "weights"), [("Conv<group=2>", (6, 2, 1, 1)), ("ConvTranspose", (4, 3, 2, 2))])
def test_the_weights_fix_a_symbolic_channel_count(node, weights):
    text = f"(float[n,%s,3,3] x) => (y) {{ y = {node}(x, w) }}"
    assert_fires(forms.fix_channel_count, network(text % "c", w=normal(*weights)), *feeds((1, 4, 3, 3), (2, 4, 3, 3)))
    assert_declines(forms.fix_channel_count, network(text % 4, w=normal(*weights)))


def test_a_transpose_of_nine_axes_is_done_in_steps():
    text = "(float[n,%s] x) => (y) { r = Reshape(x, s) t = Transpose<perm=[3,0,6,4,7,2,1,5,8]>(r) y = Reshape(t, f) }"
    before = network(text % 384, s=ints(-1, 2, 3, 2, 2, 2, 2, 2, 2), f=ints(-1, 24))
    assert_fires(forms.lower_transpose_rank, before, *feeds((1, 384), (3, 384)))
    two_dynamic = network(text % "m", s=ints(0, -1, 3, 2, 2, 2, 2, 2, 2), f=ints(-1, 24))
    assert_declines(forms.lower_transpose_rank, two_dynamic, reason="dynamic")


def normalised_layer(layer, weights, bias=6, variance=1.0, outputs="y"):
    shape = "n,4" if layer.startswith("Gemm") else "n,4,3,3"
    text = f"(float[{shape}] x) => ({outputs}) {{ a = {layer} y = BatchNormalization(a, g, s, m, v) z = Neg(a) }}"
    statistics = {name: normal(6, seed=seed) for seed, name in enumerate("gsm", 1)}
    return network(text, w=normal(*weights), b=normal(bias), v=variance * np.float32([1, 2, 3, 4, 5, 6]), **statistics)


@pytest.mark.parametrize(
    ("layer", "weights", "bias"),
    [
        ("Conv(x, w)", (6, 4, 2, 2), 6),
        ("Conv<group=2>(x, w, b)", (6, 2, 2, 2), 6),
        ("ConvTranspose<group=2>(x, w, b)", (4, 3, 2, 2), 6),
        ("Gemm<alpha=0.5, beta=3.0>(x, w, b)", (4, 6), 1),
        ("Gemm<transB=1, beta=3.0>(x, w)", (6, 4), 6),
    ],
)
def test_batch_norm_folds_into_the_layer_before_it(layer, weights, bias):
    before = normalised_layer(layer, weights, bias)
    Origin("layer").stamp(before.nodes[0])
    after = assert_fires(batch_norm.fold_batch_norm, before, *feeds((2, 4) if len(weights) == 2 else (2, 4, 3, 3)))
    assert [Origin.of(node).module for node in after.nodes] == ["layer"]


def test_a_folded_bias_of_zeros_is_left_out():
    text = "(float[n,4,3,3] x) => (y) { a = Conv(x, w) y = BatchNormalization(a, g, z, z, v) }"
    before = network(text, w=normal(6, 4, 2, 2), g=normal(6), z=np.zeros(6, np.float32), v=np.ones(6, np.float32))
    (layer,) = assert_fires(batch_norm.fold_batch_norm, before, *feeds((2, 4, 3, 3))).nodes
    assert len(layer.input) == 2


def test_batch_norm_stays_if_the_layer_is_shared_or_the_result_is_not_finite():
    assert_declines(batch_norm.fold_batch_norm, normalised_layer("Conv(x, w)", (6, 4, 1, 1), outputs="y, z"))
    negative = normalised_layer("Conv(x, w)", (6, 4, 1, 1), variance=-1.0)
    assert_declines(batch_norm.fold_batch_norm, negative, reason="do not fit")


def assignment(frame, rows=(1, 2), columns=(2, 3, 4), reduction="none"):
    indices = np.stack(np.meshgrid(rows, columns, indexing="ij"), -1).astype(np.int64)
    text = f'(float[2,3] x) => (y) {{ y = ScatterND<reduction="{reduction}">(frame, at, x) }}'
    return network(text, frame=frame.astype(np.float32), at=indices)


def test_an_assignment_into_a_uniform_frame_is_a_pad_whatever_the_box_held():
    frame = np.full((4, 6), -3.0)
    frame[1:3, 2:5] = normal(2, 3)
    assert operators(assert_fires(padding.assignment_as_pad, assignment(frame), *feeds((2, 3)))) == ["Pad"]


@pytest.mark.parametrize(
    "before",
    [
        assignment(normal(4, 6)),
        assignment(np.zeros((4, 6)), columns=(0, 2, 4)),
        assignment(np.zeros((4, 6)), rows=(2, 1)),
        assignment(np.zeros((4, 6)), rows=(-1, 0)),
        assignment(np.ones((4, 6)), reduction="add"),
    ],
)
def test_other_scatters_are_not_pads(before):
    assert_declines(padding.assignment_as_pad, before)


DYNAMIC_FRAME = """(float[h,w] x) => (y) {
    s = Shape(x) size = Add(s, margins) frame = ConstantOfShape(size)
    height = Gather(size, zero) all_rows = Range(zero, height, one) rows = Slice(all_rows, from, until)
    width = Gather(size, one) all_columns = Range(zero, width, one) columns = Slice(all_columns, from, until)
    %s }"""
ONE_AXIS_AT_A_TIME = """band = Slice(frame, from, until, front)
    p = Transpose<perm=[1,0]>(band) q = Transpose<perm=[1,0]>(x)
    c = Unsqueeze(columns, back) wide = ScatterND(p, c, q) t = Transpose<perm=[1,0]>(wide)
    r = Unsqueeze(rows, back) y = ScatterND(frame, r, t)"""
ALL_AT_ONCE = """down = Reshape(rows, upright) r = Expand(down, s) c = Expand(columns, s)
    p = Unsqueeze(r, back) q = Unsqueeze(c, back) at = Concat<axis=-1>(p, q) y = ScatterND(frame, at, x)"""


@pytest.mark.parametrize("nodes", [ONE_AXIS_AT_A_TIME, ALL_AT_ONCE])
def test_both_exporters_assignments_become_one_pad_on_dynamic_sizes(nodes):
    constants = {"margins": ints(3, 3), "from": ints(1), "until": ints(-2), "front": ints(0), "back": ints(-1)}
    before = network(DYNAMIC_FRAME % nodes, zero=np.int64(0), one=np.int64(1), upright=ints(-1, 1), **constants)
    assert operators(assert_fires(padding.assignment_as_pad, before, *feeds((1, 2), (4, 3)))) == ["Pad"]


@pytest.mark.parametrize(
    ("second", "merges"),
    [("Pad(a, p)", True), ("Pad(a, p, v)", False), ("Pad(a, crop)", False), ('Pad<mode="edge">(a, p)', False)],
)
def test_only_pads_that_add_the_same_value_merge(second, merges):
    text = f"(float[3] x) => (y) {{ a = Pad(x, p) y = {second} }}"
    before = network(text, p=ints(1, 2), crop=ints(-2, 0), v=np.float32(1))
    (assert_fires if merges else assert_declines)(padding.merge_pads, before, *feeds((3,)))


def test_transposes_merge_across_a_pad():
    text = "(float[2,3,4] x) => (y) { a = Transpose<perm=[1,2,0]>(x) b = Pad(a, p) y = Transpose<perm=[1,0,2]>(b) }"
    after = assert_fires(padding.merge_transposes, network(text, p=ints(1, 0, 2, 0, 3, 0)), *feeds((2, 3, 4)))
    assert operators(after) == ["Transpose", "Pad"]
