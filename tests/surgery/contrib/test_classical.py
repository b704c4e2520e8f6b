import numpy as np
import pytest

from onnxtrt.surgery.contrib import linear_models, preprocessing
from tests.graphs import normal
from tests.surgery.contrib.models import single
from tests.surgery.support import assert_declines, assert_fires

ROWS = [{"x": np.float32([[1, -2, 0.5], [0, 0, 0], [-1, -3, -2]])}, {"x": normal(5, 3)}]
LINEAR = {"coefficients": normal(6).tolist(), "intercepts": [0.5, -1.0]}


def model(operator, feeds=ROWS, **options):
    return single(f"ai.onnx.ml.{operator}", "x", feeds, **options)


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4)])
def test_features_are_picked_from_the_last_axis(shape):
    feed = {"x": normal(*shape), "at": np.int64([[3], [0]])}
    assert_fires(
        preprocessing.expand_feature_extractor, single("ai.onnx.ml.ArrayFeatureExtractor", "x,at", [feed]), feed
    )


@pytest.mark.parametrize(
    ("operator", "attrs"),
    [
        ("Scaler", {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}),
        ("Binarizer", {"threshold": 0.5}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ],
)
def test_rows_are_scaled_and_a_zero_row_stays_zero(operator, attrs):
    assert_fires(preprocessing.expand_scaling, model(operator, **attrs), *ROWS)


@pytest.mark.parametrize("missing", [np.nan, 2.0])
def test_missing_values_are_filled_by_column(missing):
    feed = {"x": np.float32([[missing, 1], [3, missing]])}
    before = model("Imputer", [feed], imputed_value_floats=[7.0, 8.0], replaced_value_float=missing)
    assert_fires(preprocessing.expand_imputer, before, feed)


@pytest.mark.parametrize(
    "values", [{"values_int64s": [5, 6, 7]}, {"values_floats": [0.5, 1.5, 2.5], "default_float": 9.0}]
)
def test_labels_are_looked_up_with_a_default(values):
    feed = {"x": np.int64([30, 4, -10, 2**40])}
    before = model("LabelEncoder", [feed], keys_int64s=[-10, 2**40, 30], **values)
    assert_fires(preprocessing.expand_label_encoder, before, feed)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC"])
def test_a_linear_classifier_gives_labels_and_scores(transform):
    before = model(
        "LinearClassifier", outputs="label,scores", classlabels_ints=[7, 3], post_transform=transform, **LINEAR
    )
    assert_fires(linear_models.expand_linear_classifier, before, *ROWS)


def test_a_linear_regressor_has_a_row_of_weights_for_each_target():
    assert_fires(linear_models.expand_linear_regressor, model("LinearRegressor", targets=2, **LINEAR), *ROWS)


def test_a_transform_without_a_rewrite_is_declined():
    before = model("LinearRegressor", targets=2, post_transform="PROBIT", **LINEAR)
    assert_declines(linear_models.expand_linear_regressor, before, reason="PROBIT")


def test_text_labels_are_declined():
    before = model("LinearClassifier", outputs="label,scores", classlabels_strings=["a", "b"], **LINEAR)
    assert_declines(linear_models.expand_linear_classifier, before, reason="no strings")
    before = model("LabelEncoder", keys_floats=[1.0], values_strings=["a"])
    assert_declines(preprocessing.expand_label_encoder, before, reason="no strings")


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_an_unknown_category_is_all_zeros_unless_it_must_be_refused(dtype):
    feed = {"x": np.array([[2.5], [-1], [7], [0]]).astype(dtype)}
    assert_fires(preprocessing.expand_one_hot_encoder, model("OneHotEncoder", [feed], cats_int64s=[2, 0, -1]), feed)
    strict = model("OneHotEncoder", [feed], cats_int64s=[2, 0, -1], zeros=0)
    assert_declines(preprocessing.expand_one_hot_encoder, strict, reason="unknown category")


@pytest.mark.parametrize("widths", [[3, 4], [2, 6]])
def test_features_are_joined_at_their_stated_widths(widths):
    feeds = [{"a": normal(rows, 3), "b": normal(rows, 2, 2)} for rows in (1, 4)]
    before = single("ai.onnx.ml.FeatureVectorizer", "a,b", feeds, inputdimensions=widths)
    assert_fires(preprocessing.expand_feature_vectorizer, before, *feeds)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances_to_every_point_are_measured(metric):
    before = single("com.microsoft.CDist", "x,points", ROWS, {"points": normal(4, 3)}, metric=metric)
    assert_fires(preprocessing.expand_distances, before, *ROWS)


def test_distances_that_would_take_too_much_memory_are_declined():
    feed = {"x": normal(8192, 4)}
    before = single("com.microsoft.CDist", "x,x", [feed], metric="euclidean")
    assert_declines(preprocessing.expand_distances, before, reason="the limit")
