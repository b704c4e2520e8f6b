import pytest

from onnxtrt import InputError
from onnxtrt.core.signature import Signature, TensorSpec


def refusal(conditions, rows, columns=6):
    signature = Signature((TensorSpec("x", "float32", (1, 1), (8, 8), (64, 64), ("n", "m")),), conditions)
    with pytest.raises(InputError) as caught:
        signature.check({"x": (rows, columns)})
    return str(caught.value)


@pytest.mark.parametrize(
    ("conditions", "rows", "words", "nearest"),
    [
        (("n == 4 * (n // 4)",), 6, "a multiple of 4", "sizes are 4 and 8"),
        (("(n - 1) % 8 == 0",), 12, "1 more than a multiple of 8", "sizes are 9 and 17"),
        (("n % 2 == 0", "n % 3 == 0"), 7, "a multiple of 6", "sizes are 6 and 12"),
        (("n // 3 <= 2",), 20, "at most 8", "size is 8"),
        (("n != 7",), 7, "other than 7", "sizes are 6 and 8"),
        (("int(sqrt(n)) ** 2 == n",), 20, "another size", "sizes are 16 and 25"),
        (("m * 2 == n",), 5, "12 when x.shape[1] is 6", "size is 12"),
    ],
)
def test_a_condition_is_told_in_words_with_the_nearest_valid_sizes(conditions, rows, words, nearest):
    expected = f"the model needs x.shape[0] to be {words}, but x.shape[0] is {rows}. The nearest valid {nearest}."
    assert refusal(conditions, rows) == expected


def test_a_condition_that_no_single_change_meets_is_shown_as_it_is():
    assert "needs x.shape[0] * x.shape[1] == 49, but" in refusal(("n * m == 49",), 5)
