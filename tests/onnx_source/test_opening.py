import json

import numpy as np
import pytest
import torch

from onnxtrt import ConversionError, InputError
from onnxtrt.onnx_source import open_onnx
from onnxtrt.runtime.calling import onnx_file as convention
from tests.graphs import integers, normal, proto

RANGE = ((1, 3), (2, 3), (5, 3))


def pair(a="n", b="n"):
    return proto(f"(float[{a},3] a, float[{b},3] b) => (float[{a},3] y, float[{b},3] z) {{ y = Abs(a)  z = Neg(b) }}")


def dims(value):
    return [
        dim.dim_param or (dim.dim_value if dim.HasField("dim_value") else None)
        for dim in value.type.tensor_type.shape.dim
    ]


def batches(part):
    return {len(next(iter(trial.feed.values()))) for trial in part.trials}


def test_a_sample_alone_fixes_the_dynamic_dimensions():
    part = open_onnx(pair(), (normal(4, 3), normal(4, 3)))
    assert not part.signature.is_dynamic
    assert dims(part.network.inputs[0]) == [4, 3]
    assert [(trial.label, trial.given) for trial in part.trials] == [("sample", True), ("second input", False)]


def test_without_ranges_or_data_the_error_gives_the_flags():
    with pytest.raises(InputError, match=r"--min-shapes a:1x3,b:1x3 --opt-shapes a:4x3,b:4x3 --max-shapes a:8x3,b:8x3"):
        open_onnx(pair())


def test_a_range_reaches_the_inputs_that_share_its_symbol_and_both_ends_are_tried():
    part = open_onnx(pair(), shapes={"a": RANGE})
    assert [(spec.high, spec.symbols) for spec in part.signature.inputs] == [((5, 3), ("n", None))] * 2
    assert batches(part) >= {1, 2, 5}
    assert "made-up data" in part.notes[0]


@pytest.mark.parametrize(
    ("model", "sample", "other_range"),
    [
        (pair("n", "m"), None, RANGE),
        (pair("?", "?"), None, RANGE),
        (pair("None", "None"), None, RANGE),
        (pair(), None, ((1, 3), (2, 3), (9, 3))),
        (pair(), (normal(2, 3), normal(3, 3)), RANGE),
    ],
)
def test_dimensions_are_not_tied_without_good_reason(model, sample, other_range):
    part = open_onnx(model, sample, {"a": RANGE, "b": other_range})
    assert part.signature.problem({"a": (1, 3), "b": (4, 3)}) is None
    first, second = (dims(value)[0] for value in part.network.inputs)
    assert first != second
    assert dims(part.network.model.graph.output[1])[0] in (None, second)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"c": RANGE}, "'c', which is not an input. The inputs are: 'a', 'b'"),
        ({"a": ((1,), (2,), (3,))}, "of rank 1"),
        ({"a": RANGE[::-1]}, "min <= opt <= max"),
        ({"a": ((1, 3), (1, 3), (1, 4))}, r"max shape of 'a' is \[1, 4\], but the model declares \[n, 3\]"),
        ({"a": (2, 3)}, "min_shape, opt_shape, max_shape"),
        ({"a": ((1, 3), (1, 3), (10**20, 3))}, "too large"),
    ],
)
def test_a_bad_range_is_refused(shapes, cause):
    with pytest.raises(InputError, match=cause):
        open_onnx(pair(), shapes=shapes)


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (normal(2, 3), "'b' is missing"),
        ({"a": normal(2, 3), "c": normal(2, 3)}, "no input 'c'"),
        ((normal(2, 3),) * 3, "3 inputs were given"),
        ((normal(2, 4), normal(2, 3)), r"'a' has shape \[2, 4\]"),
        ((normal(9, 3), normal(9, 3)), r"outside \[1..5, 3\]"),
        ((np.full((2, 3), "x"), normal(2, 3)), "the model takes float32"),
        ((np.full((2, 3), 1j), normal(2, 3)), "has type complex128"),
        ((np.full((2, 3), 1e300), normal(2, 3)), r"cannot hold 1e\+300"),
        ((None, normal(2, 3)), "has type object"),
    ],
)
def test_bad_data_is_refused(sample, cause):
    with pytest.raises(InputError, match=cause):
        open_onnx(pair(), sample, {"a": RANGE})


def test_data_is_cast_where_that_only_rounds_and_is_copied():
    wide, tensor = normal(2, 3, dtype=np.float64), torch.ones(2, 3, requires_grad=True)
    feed = open_onnx(pair(), {"b": tensor, "a": wide}).trials[0].feed
    np.testing.assert_array_equal(feed["a"], wide.astype(np.float32), strict=True)
    assert not np.shares_memory(feed["b"], tensor.detach().numpy())
    whole = proto("(int32[2] i) => (int32[2] y) { y = Neg(i) }")
    assert open_onnx(whole, np.array([1, 2])).trials[0].feed["i"].dtype == np.int32
    for lossy in ([2**40, 0], [0.5, 0]):
        with pytest.raises(InputError, match="cannot hold"):
            open_onnx(whole, np.array(lossy))


def test_an_input_of_unknown_rank_takes_the_samples():
    model = proto("(float[] x) => (float[] y) { y = Abs(x) }")
    assert dims(open_onnx(model, inputs=[normal(2, 5)]).network.inputs[0]) == [2, 5]


def test_made_up_indices_stay_inside_a_small_table_and_wrong_given_ones_are_refused():
    model = proto("(int64[n] ids) => (float[n,4] y) { y = Gather(table, ids) }", table=normal(3, 4))
    shapes = {"ids": ((1,), (6,), (9,))}
    part = open_onnx(model, shapes=shapes)
    assert batches(part) >= {1, 9}
    assert all(np.abs(trial.feed["ids"]).max() < 3 for trial in part.trials)
    with pytest.raises(InputError, match="fails on the given input 2: Gather"):
        open_onnx(model, integers(0, 3, 6), shapes, [np.array([7])])


def test_dimensions_that_must_be_equal_under_different_names_are_still_tried_in_between():
    model = proto("(float[n,3] a, float[m,3] b) => (y) { y = Concat<axis=1>(a, b) }")
    part = open_onnx(model, (normal(2, 3), normal(2, 3)), {"a": RANGE, "b": RANGE})
    assert not part.notes
    assert batches(part) > {1, 2, 5}


def test_a_variation_that_the_model_refuses_leaves_a_note():
    model = proto("(float[n] x) => (y) { y = Reshape(x, rows) }", rows=[-1, 7])
    part = open_onnx(model, normal(7), {"x": ((7,), (7,), (14,))})
    assert batches(part) == {7, 14}
    assert part.notes[0].startswith("Not checked on the mixed shapes")


def test_a_range_whose_end_the_model_cannot_run_is_refused():
    model = proto(
        "(float[n] x) => (float[n] y) { n = Shape(x)  p = Slice(table, zero, n)  y = Add(x, p) }",
        table=normal(8),
        zero=[0],
    )
    assert batches(open_onnx(model, shapes={"x": ((1,), (4,), (8,))})) >= {1, 8}
    with pytest.raises(InputError, match=r"fails at the largest shapes of the range \('x' \[9\]\)"):
        open_onnx(model, shapes={"x": ((1,), (4,), (9,))})


def test_an_unknown_operator_is_named_unless_a_plugin_may_bring_it():
    model = proto("(float[2] x) => (float[2] y) { y = my.ops.Relu(x) }")
    with pytest.raises(ConversionError, match=r"unknown operator my\.ops\.Relu .*--plugins"):
        open_onnx(model)
    assert len(open_onnx(model, plugins=True).trials) == 2
    assert open_onnx(proto("(float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x)  unused = my.Op(x) }")).trials


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", "input 'x' is an ONNX sequence"),
        ("(float[2] x) => (string[2] y) { y = Cast<to=8>(x) }", "output 'y' is a tensor of string"),
        ("(float[2] x) => (y) { y = SequenceConstruct(x) }", "output 'y' is not a tensor"),
    ],
)
def test_inputs_and_outputs_must_be_tensors_of_numbers(text, cause):
    with pytest.raises(InputError, match=cause):
        open_onnx(proto(text))


def test_a_saved_convention_takes_positions_names_tensors_and_arrays():
    original = open_onnx(pair(), shapes={"a": RANGE}).convention
    loaded = convention.from_dict(json.loads(json.dumps(original.to_dict())))
    a, b = torch.ones(2, 3), torch.zeros(2, 3)
    for args, kwargs in (((a, b), {}), ((a,), {"b": b}), ((), {"b": b, "a": a}), (({"b": b, "a": a},), {})):
        bound = loaded.bind(args, kwargs)
        assert bound["a"] is a and bound["b"] is b
        assert loaded.finish({"z": b, "y": a}, args, kwargs)["y"] is a
    arrays = (np.ones((2, 3)), normal(2, 3)[::-1])
    assert loaded.bind(arrays, {})["a"].dtype == torch.float32
    results = loaded.finish({"z": b, "y": a}, arrays, {})
    assert list(results) == ["y", "z"] and isinstance(results["y"], np.ndarray)
    with pytest.raises(InputError, match="'a' was given twice"):
        loaded.bind((a,), {"a": a, "b": b})
    with pytest.raises(InputError, match="damaged"):
        convention.from_dict({"kind": "onnx", "inputs": [{"name": "a", "dtype": "nonsense"}], "outputs": []})
