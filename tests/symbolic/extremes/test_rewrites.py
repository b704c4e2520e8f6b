"""The rewrites for what the sweep shows to be wrong in real engines."""

import numpy as np
import pytest

from onnxtrt.surgery.numeric.activations import move_alpha_out_of_elu
from onnxtrt.surgery.numeric.einsum import expand_einsum_with_diagonal
from onnxtrt.surgery.numeric.reductions import stabilise_log_softmax
from tests.graphs import normal
from tests.surgery.one_node import one_node
from tests.surgery.support import assert_declines, assert_fires, operators


@pytest.mark.parametrize("alpha", [2.0, 0.0, -0.5])
def test_no_elu_keeps_an_alpha(alpha):
    elu, _ = assert_fires(move_alpha_out_of_elu, *one_node("Elu", normal(3, 4), alpha=alpha)).nodes
    assert (elu.op_type, list(elu.attribute)) == ("Elu", [])


def test_a_plain_elu_stays():
    assert_declines(move_alpha_out_of_elu, *one_node("Elu", normal(3, 4), alpha=1.0))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float16, 1e-3)])
@pytest.mark.parametrize("options", [{}, {"axis": 0}])
def test_log_softmax_keeps_results_far_below_zero(dtype, tolerance, options):
    case = one_node("LogSoftmax", np.array([[100, 120, -120], [-200, -np.inf, -1000]], dtype), **options)
    assert not {"Softmax", "LogSoftmax"} & set(
        operators(assert_fires(stabilise_log_softmax, *case, tolerance=tolerance))
    )


@pytest.mark.parametrize("equation", ["nii->ni", "...ii", "i j i -> j"])
def test_a_diagonal_is_selected_and_not_multiplied_out(equation):
    x = normal(2, 2, 2)
    x[0, 0, 1] = np.inf
    found = set(operators(assert_fires(expand_einsum_with_diagonal, *one_node("Einsum", x, equation=equation))))
    assert not {"Einsum", "Mul"} & found


def test_a_letter_that_two_operands_have_is_no_diagonal():
    case = one_node("Einsum", normal(2, 3, 3), normal(2, 3, 3), equation="... i j, ... j k -> ... i k")
    assert_declines(expand_einsum_with_diagonal, *case)
