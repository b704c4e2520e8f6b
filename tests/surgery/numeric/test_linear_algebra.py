import numpy as np
import pytest

from onnxtrt.surgery.numeric.einsum import expand_einsum
from onnxtrt.surgery.numeric.elimination import expand_determinant, expand_inverse
from tests.graphs import integers, network, normal
from tests.surgery.one_node import normals, one_node
from tests.surgery.support import assert_declines, assert_fires, operators

INVERSE = "(float[n,3,3] x) => (float[n,3,3] y) { y = com.microsoft.Inverse(x) }"
EXCHANGE = np.float32([[[0, 2, 0], [0, 0, 3], [4, 0, 0]]])


@pytest.mark.parametrize("order", [1, 2, 5])
def test_determinants_of_a_batch(order):
    assert_fires(expand_determinant, *one_node("Det", normals((1, order, order), (4, order, order))))


def test_determinants_with_zero_pivots():
    singular = np.float32([[[0, 1, 2], [0, 3, 4], [0, 5, 6]]])
    assert_fires(expand_determinant, *one_node("Det", np.concatenate([EXCHANGE, EXCHANGE[:, ::-1], singular])))


def test_a_large_determinant_is_declined():
    assert_declines(expand_determinant, *one_node("Det", normal(17, 17)), reason="up to 16")


def test_inverses_exchange_rows():
    assert_fires(expand_inverse, network(INVERSE), {"x": EXCHANGE}, {"x": normal(4, 3, 3)})


def test_an_inverse_of_varying_size_is_declined():
    assert_declines(expand_inverse, network(INVERSE.replace("3,3", "k,k")), reason="fixed size")


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("zb,bc,cd", [(3, 4), (4, 5), (5, 2)]),
        ("...ij, ...jK -> ...Ki", [(2, 3, 2, 4), (2, 3, 4, 5)]),
        ("Bij->iB", [(2, 3, 3)]),
        ("aA,A,b->", [(2, 3), (3,), (4,)]),
    ],
)
def test_equations_are_broken_into_plain_ones(equation, shapes):
    assert_fires(expand_einsum, *one_node("Einsum", *(normal(*shape) for shape in shapes), equation=equation))


def test_integer_products_are_exact():
    case = one_node("Einsum", integers(0, 10**6, 2, 3), integers(0, 10**6, 4, 3), equation="ij,kj->ki")
    assert not {"Einsum", "MatMul"} & set(operators(assert_fires(expand_einsum, *case)))


def test_a_large_integer_product_is_declined():
    graph = network('(int64[999,999] x) => (y) { y = Einsum<equation="ij,jk->ik">(x, x) }')
    assert_declines(expand_einsum, graph, reason="the limit is")
