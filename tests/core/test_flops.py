import pytest
from onnx import helper

from onnxtrt.core.flops import flops


def count(operator, inputs, output, **attributes):
    shapes = {f"x{index}": shape for index, shape in enumerate(inputs)}
    return flops(helper.make_node(operator, list(shapes), ["y"], **attributes), shapes | {"y": output})


@pytest.mark.parametrize(
    ("operator", "inputs", "output", "attributes", "multiply_adds"),
    [
        ("MatMul", [(7, 2, 3), (3, 5)], (7, 2, 5), {}, 7 * 2 * 3 * 5),
        ("Gemm", [(3, 2), (3, 5)], (2, 5), {"transA": 1}, 2 * 3 * 5),
        ("Conv", [(1, 4, 9), (6, 2, 3)], (1, 6, 7), {"group": 2}, 6 * 7 * 2 * 3),
        ("ConvTranspose", [(1, 4, 7), (4, 6, 3)], (1, 6, 9), {}, 4 * 7 * 6 * 3),
        ("Attention", [(1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 4)], (1, 2, 3, 4), {}, 2 * 3 * 5 * (8 + 4)),
        ("Einsum", [(7, 2, 3), (1, 3, 5)], (7, 2, 5), {"equation": "...ij, ...jk -> ...ik"}, 7 * 2 * 3 * 5),
        ("LSTM", [(7, 2, 3), (1, 20, 3), (1, 20, 5)], (7, 1, 2, 5), {}, 7 * 2 * 20 * (3 + 5)),
    ],
)
def test_a_matrix_operator_counts_two_for_each_multiply_add(operator, inputs, output, attributes, multiply_adds):
    assert count(operator, inputs, output, **attributes) == 2 * multiply_adds


def test_other_operators_count_the_elements_that_they_touch():
    assert count("ReduceSum", [(4, 5)], (4,)) == count("Add", [(4, 1), (5,)], (4, 5)) == 20
    assert count("Gather", [(1000, 5), (2,)], (2, 5)) == 10
    assert count("Reshape", [(4, 5), (1,)], (20,)) == 0


def test_a_foreign_operator_is_not_taken_for_the_standard_one():
    assert count("MatMul", [(2, 3), (3, 5)], (2, 5), domain="mine") == 15


def test_unknown_shapes_count_as_empty():
    assert flops(helper.make_node("Conv", ["x", "w"], ["y"]), {}) == 0
