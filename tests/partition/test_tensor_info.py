from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.partition.tensor_info import TensorInfo
from tests.graphs import network, normal

NET = network("(float[n] x) => (float[m] y) <float[n] a> { a = Relu(x) y = Concat<axis=0>(a, a) }")
SIGNATURE = Signature((TensorSpec("x", "float32", (1,), (2,), (64,), ("n",)),))


def measured_on(*sizes):
    return TensorInfo(NET, SIGNATURE, [{"x": normal(size)} for size in sizes], {})


def test_bounds_are_measured_at_the_ends_of_the_range():
    assert measured_on(2, 1, 64).bounds("y") == ((2,), (128,))


def test_trials_that_stop_short_of_the_range_give_no_upper_bound_but_the_declared_one():
    tensors = measured_on(2, 1, 9)
    assert tensors.bounds("y") is None
    assert tensors.bounds("a") == ((1,), (64,))
