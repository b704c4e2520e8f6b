from math import inf, nan

import pytest
import torch

from onnxtrt.core.tolerances import is_close


@pytest.mark.parametrize(
    ("got", "want", "close"),
    [
        ([100.0, 0.9], [100.0, 0.0], True),
        ([100.0, 1.1], [100.0, 0.0], False),
        ([nan, inf, 1.0], [nan, inf, 1.0], True),
        ([inf, 2.0], [inf, 1.0], False),
        ([nan], [1.0], False),
        ([1000], [1001], False),
        ([1], [1.0], False),
        ([1.0, 1.0], [1.0], False),
        ([], [], True),
    ],
)
def test_closeness_is_relative_to_the_largest_finite_value(got, want, close):
    assert is_close(torch.tensor(got), torch.tensor(want), 0.01) == close
