import dataclasses
import json

import pytest

from onnxtrt.core.signature import Signature, TensorSpec, evaluate
from onnxtrt.errors import InputError

IMAGE = TensorSpec("image", "float32", (1, 16), (2, 32), (4, 64), ("n", "h"))
MASK = TensorSpec("mask", "bool", (1, 3), (2, 3), (4, 3), ("n", None))
SIGNATURE = Signature((IMAGE, MASK), ("h % 16 == 0",))


@pytest.mark.parametrize(("n", "h"), [(1, 16), (3, 48), (4, 64)])
def test_the_whole_range_is_accepted(n, h):
    assert SIGNATURE.problem({"image": (n, h), "mask": (n, 3)}, {"image": "float32", "mask": "bool"}) is None


@pytest.mark.parametrize(
    ("image", "mask", "words"),
    [
        ((5, 16), (5, 3), "'image' has shape [5, 16], but the model was converted for [1..4, 16..64]"),
        ((0, 16), (0, 3), "'image' has shape [0, 16]"),
        ((1, 16), (1, 3, 1), "'mask' has shape [1, 3, 1], but the model was converted for [1..4, 3]"),
        ((2, 16), (1, 3), "mask.shape[0] is 1, but it must equal image.shape[0], which is 2"),
        ((1, 17), (1, 3), "needs image.shape[1] to be a multiple of 16, but image.shape[1] is 17"),
    ],
)
def test_a_wrong_shape_is_named_with_what_is_allowed(image, mask, words):
    with pytest.raises(InputError) as caught:
        SIGNATURE.check({"image": image, "mask": mask})
    assert words in str(caught.value)


def test_a_wrong_type_is_named():
    problem = SIGNATURE.problem({"image": (1, 16), "mask": (1, 3)}, {"image": "float32", "mask": "int64"})
    assert problem == "'mask' has type int64, but the model was converted for bool."


def test_it_survives_json():
    assert Signature.from_dict(json.loads(json.dumps(dataclasses.asdict(SIGNATURE)))) == SIGNATURE


def test_only_a_range_makes_it_dynamic():
    assert SIGNATURE.is_dynamic and not Signature((TensorSpec.fixed("x", "int64", [2, 0]),)).is_dynamic


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(a + 1) // 2 * b - -1", 13),
        ("ceil(a / b) + floor(a / b)", 5),
        ("max(a, b) ** 2", 49),
        ("a if a < b else b", 3),
        ("not (a == 7 and b != 3)", True),
        ("a > b or 1 // 0", True),
    ],
)
def test_conditions_mean_what_they_do_in_python(text, value):
    assert evaluate(text, {"a": 7, "b": 3}) == value


@pytest.mark.parametrize("text", ["a.real", "print(a)", "'a' * 9", "[a]", "unknown"])
def test_anything_else_is_not_evaluated(text):
    with pytest.raises(ValueError, match="not a condition"):
        evaluate(text, {"a": 7})


def test_a_condition_that_divides_by_zero_does_not_hold():
    assert "needs" in Signature((IMAGE,), ("h % (n - 1) == 0",)).problem({"image": (1, 16)})
