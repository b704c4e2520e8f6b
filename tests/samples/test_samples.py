import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxtrt import InputError, samples
from onnxtrt.core.signature import Signature, TensorSpec
from tests.graphs import integers, normal


def spec(name, array, *dims):
    """A dimension is None where it is fixed, else (symbol, low, high)."""
    dims = dims + (None,) * (array.ndim - len(dims))
    low, high = (
        tuple(size if d is None else d[end] for d, size in zip(dims, array.shape, strict=True)) for end in (1, 2)
    )
    return TensorSpec(name, array.dtype.name, low, array.shape, high, tuple(d and d[0] for d in dims))


def first_feeds(feed, conditions=(), **dims):
    signature = Signature(tuple(spec(name, array, *dims.get(name, ())) for name, array in feed.items()), conditions)
    return {variation.label: next(iter(variation.feeds)) for variation in samples.variations(signature, feed)}


def varied(array, *dims):
    return [feed["x"] for feed in first_feeds({"x": array}, x=dims).values()]


def test_inputs_without_a_range_are_fixed():
    ranges = samples.shape_ranges({"x": [[1, 3], (2, 3), np.array([4, 3])]}, {"x": (2, 3), "z": (5,)})
    assert ranges == {"x": ((1, 3), (2, 3), (4, 3)), "z": ((5,), (5,), (5,))}


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"y": ((1,), (2,), (4,))}, "'y', which is not a tensor input. The inputs are: 'x'"),
        ({"x": ((1, 1), (2, 1), (4, 1))}, "Give 1 sizes"),
        ({"x": ((3,), (2,), (4,))}, "min <= opt <= max"),
        ({"x": ((-1,), (2,), (4,))}, "0 <= min"),
        ({"x": ((3,), (3,), (4,))}, "dimension 0 of the sample is 2"),
        ({"x": ((1,), (2.5,), (4,))}, "whole numbers"),
        ({"x": ((1,), (4,))}, "three shapes"),
        ({"x": (1, 2, 4)}, "three shapes"),
    ],
)
def test_a_bad_range_is_refused_with_its_cause(shapes, words):
    with pytest.raises(InputError, match=words):
        samples.shape_ranges(shapes, {"x": (2,)})


def test_a_fixed_model_gets_one_more_input_which_is_seeded_and_alike():
    sample = normal(20, 50) * 7 + 3
    (other,) = varied(sample)
    np.testing.assert_array_equal(other, varied(sample)[0])
    assert abs(np.corrcoef(sample.ravel(), other.ravel())[0, 1]) < 0.1
    assert (other.mean(), other.std()) == pytest.approx((3, 7), abs=0.7)


def test_the_ends_of_the_range_and_an_odd_size_are_tried():
    feeds = first_feeds({"x": normal(2, 8), "z": normal(2)}, x=[("n", 1, 6), ("t", 1, 64)], z=[("n", 1, 6)])
    shapes = {label: feed["x"].shape for label, feed in feeds.items()}
    assert [shapes[label] for label in ("second input", "smallest shapes", "largest shapes")] == [
        (2, 8),
        (1, 1),
        (6, 64),
    ]
    assert all(size % 2 for size in shapes["mixed shapes"])
    assert all(len(feed["x"]) == len(feed["z"]) for feed in feeds.values())


def test_the_optimal_shape_is_tried_where_the_sample_has_another():
    signature = Signature((TensorSpec("x", "float32", (1,), (5,), (9,), ("n",)),))
    found = {v.label: next(iter(v.feeds))["x"].shape for v in samples.variations(signature, {"x": normal(2)})}
    assert found["optimal shapes"] == (5,)


def test_sizes_meet_the_conditions():
    feed = {"x": normal(32, 3), "z": normal(35)}
    feeds = first_feeds(feed, ("h % 16 == 0", "t == h + p"), x=[("h", 5, 100), ("p", 1, 9)], z=[("t", 1, 100)])
    found = {label: (*feed["x"].shape, len(feed["z"])) for label, feed in feeds.items()}
    assert (found["smallest shapes"], found["largest shapes"]) == ((16, 1, 17), (96, 4, 100))
    assert all(h % 16 == 0 and t == h + p for h, p, t in found.values())


@given(
    st.sampled_from(
        ["float32", "float64", "float16", ml_dtypes.bfloat16, "int64", "uint8", "int8", "bool", "complex64"]
    ),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([0, 1, 30]),
)
def test_every_alternative_fits_the_signature(dtype, shape, spread):
    sample = np.asarray(np.abs(normal(*shape)) * spread).astype(dtype)
    signature = Signature((spec("x", sample, *((f"s{axis}", 0, 7) for axis in range(len(shape)))),))
    for variation in samples.variations(signature, {"x": sample}):
        for feed in variation.feeds:
            signature.check({"x": feed["x"].shape}, {"x": feed["x"].dtype.name})
            assert np.isfinite(feed["x"]).all()


ROWS = ("n", 1, 40)


def test_positive_values_stay_positive_and_do_not_repeat():
    for values in varied(np.exp(normal(6, 9)), ROWS):
        assert values.min() > 0
        assert len(np.unique(values)) == values.size


def test_a_sample_of_zeros_is_not_the_only_thing_tried():
    assert all(values.std() > 0.1 for values in varied(np.zeros((2, 3, 8), "f"), ROWS))


def test_sorted_rows_stay_sorted_and_probabilities_sum_to_one():
    assert all((np.diff(values) >= 0).all() for values in varied(np.sort(normal(3, 7)), ROWS, ("t", 3, 30)))
    weights = np.exp(normal(3, 7))
    for values in varied(weights / weights.sum(-1, keepdims=True), ROWS):
        np.testing.assert_allclose(values.sum(-1), 1, atol=1e-5)


def test_boxes_keep_their_corners_in_order_and_their_image_index_whole():
    corner = np.abs(normal(5, 2)) * 50
    rois = np.concatenate([integers(0, 2, 5, 1), corner, corner + 3], 1).astype("f")
    for values in varied(rois, ROWS):
        assert set(values[:, 0]) <= {0, 1}
        assert (values[:, 3:] > values[:, 1:3]).all()


def test_boxes_in_whole_pixels_stay_boxes():
    for values in varied(np.array([[10, 40, 30, 45], [5, 2, 9, 8]], "f"), ROWS):
        assert (values[:, 2:] > values[:, :2]).all()


def test_a_positive_definite_matrix_stays_so():
    root = normal(3, 4, 9)
    for values in varied(root @ root.transpose(0, 2, 1), ROWS):
        np.testing.assert_allclose(values, values.transpose(0, 2, 1), rtol=1e-6)
        assert np.linalg.eigvalsh(values).min() > 0


def test_features_keep_their_own_scales():
    scales = np.logspace(-3, 3, 10, dtype="f")
    values = varied(normal(30, 10) * scales, ROWS)[0]
    np.testing.assert_allclose(values.std(0) / scales, 1, atol=0.6)


@pytest.mark.parametrize(("on", "off", "dtype"), [(1, 0, "int64"), (1, 0, "f"), (True, False, "?"), (0, -np.inf, "f")])
def test_a_padding_mask_stays_one(on, off, dtype):
    mask = np.where(np.arange(6) < [[6], [3]], on, off).astype(dtype)
    for values in varied(mask, ROWS, ("t", 1, 20)):
        kept = values == on
        assert (kept | (values == off)).all()
        assert kept[:, 0].all()
        assert (kept[:, :-1] >= kept[:, 1:]).all()


def test_a_mask_of_ones_is_also_tried_with_padding():
    assert not varied(np.ones((2, 8), np.int64))[0].all()


def test_lengths_of_one_are_not_taken_for_a_mask():
    assert all(values.all() for values in varied(np.ones(2, np.int32), ROWS))


def test_a_causal_mask_stays_causal():
    for values in varied(np.tri(4, dtype=bool), ("t", 1, 9), ("t", 1, 9)):
        np.testing.assert_array_equal(values, np.tri(len(values)))


def test_token_ids_come_from_the_sample_and_positions_count_up():
    ids, dims = integers(1000, 30000, 2, 8), [ROWS, ("t", 1, 64)]
    for feed in first_feeds({"ids": ids, "at": np.tile(np.arange(8), (2, 1))}, ids=dims, at=dims).values():
        assert np.isin(feed["ids"], ids).all()
        assert (np.diff(feed["at"]) == 1).all()


def test_indices_and_lengths_follow_a_dimension_that_shrinks():
    feed = {"nodes": normal(20, 3), "edges": np.arange(60).reshape(2, 30) * 7 % 20, "lengths": np.array([20, 3, 11])}
    for other in first_feeds(feed, nodes=[("n", 2, 50)], edges=[None, ("e", 1, 99)]).values():
        count = len(other["nodes"])
        assert 0 <= other["edges"].min() <= other["edges"].max() < count
        assert 1 <= other["lengths"].min() <= other["lengths"].max() == count


def test_indices_that_do_not_repeat_still_do_not():
    feed = {"rows": normal(10, 3), "at": np.array([7, 2, 5])}
    for other in first_feeds(feed, rows=[("n", 4, 30)], at=[("k", 3, 9)]).values():
        assert len(set(other["at"])) == len(other["at"])
        assert other["at"].max() < len(other["rows"])


def test_the_last_resort_points_every_index_at_the_first_element():
    feed = {"images": normal(3, 4), "flat": np.array([11, 7]), "rois": np.array([[2, 0.5, 1, 3, 4]], "f")}
    signature = Signature(tuple(spec(name, x, *[ROWS] * (name == "images")) for name, x in feed.items()))
    *_, last = next(v for v in samples.variations(signature, feed) if v.label == "smallest shapes").feeds
    assert (last["flat"].tolist(), last["rois"].tolist()) == ([0, 0], [[0, 0.5, 1, 3, 4]])


def test_a_permutation_stays_one():
    for values in varied(np.array([3, 0, 4, 1, 2]), ROWS):
        assert sorted(values) == list(range(len(values)))


def test_resizing_crops_and_repeats():
    np.testing.assert_array_equal(samples.resize(np.array([[1, 2], [3, 4]]), (1, 5)), [[1, 2, 1, 2, 1]])


def test_an_input_that_brings_new_nans_is_not_meaningful():
    fine, spoilt = {"y": np.ones(2)}, {"y": np.array([1, np.nan])}
    assert [samples.is_meaningful(*pair) for pair in [(fine, fine), (spoilt, fine), (spoilt, spoilt)]] == [1, 0, 1]


def test_invented_inputs_follow_their_names():
    def invented(name, dtype, **options):
        return samples.invent(TensorSpec.fixed(name, dtype, (2, 50)), 0, **options)

    assert invented("attention_mask", "int64").all()
    assert (invented("position_ids", "int64") == np.arange(50)).all()
    assert invented("token_type_ids", "int64").max() == 1
    assert invented("input_ids", "int32").max() > 50
    assert invented("input_ids", "int32", careful=True).max() == 1
    assert invented("x", "float16").min() < 0 < invented("x", "float16", careful=True).min()
