from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.partition.tensor_info import TensorInfo
from tests.graphs import network, normal

NET = network("(float[n] x) => (float[m] y) <float[n] a> { a = Relu(x) y = Concat<axis=0>(a, a) }")
SIGNATURE = Signature((TensorSpec("x", "float32", (1,), (2,), (64,), ("n",)),))


def measured_on(*sizes):
    return TensorInfo(NET, SIGNATURE, [{"x": normal(size)} for size in sizes], {})


def test_bounds_are_measured_at_the_ends_of_the_range():
    assert measured_on(2, 1, 64).bounds("y") == ((2,), (128,))


def test_where_the_trials_stop_short_of_the_range_its_top_is_inferred():
    tensors = measured_on(2, 1, 9)
    assert tensors.bounds("y") == ((2,), (128,))
    assert tensors.bounds("a") == ((1,), (64,))


def test_optimal_shapes_that_no_trial_has_are_inferred_too():
    assert measured_on(5, 1, 9).profiles(["x", "y"])[0].shapes == {"x": ((1,), (2,), (64,)), "y": ((2,), (4,), (128,))}


def test_each_dimension_at_its_top_in_turn_is_not_taken_for_the_top():
    net = network("(float[n, m] x) => (float[k] y) { y = Reshape(x, flat) }", flat=[-1])
    signature = Signature((TensorSpec("x", "float32", (1, 1), (2, 2), (30, 40), ("n", "m")),))
    feeds = [{"x": normal(*shape)} for shape in ((2, 2), (1, 1), (30, 1), (1, 40))]
    assert TensorInfo(net, signature, feeds, {}).bounds("y") == ((1,), (1200,))


def test_a_size_that_cannot_be_inferred_gets_no_bound_and_a_profile_in_proportion():
    net = network("(float[n] x) => (float[m] y) { y = com.microsoft.Gelu(x) }")
    tensors = TensorInfo(net, SIGNATURE, [{"x": normal(size)} for size in (2, 1, 8)], {})
    assert tensors.bounds("y") is None
    assert tensors.profiles(["y"])[0].shapes["y"] == ((1,), (2,), (64,))


def test_the_top_is_inferred_in_a_graph_of_an_old_opset():
    net = network("(float[n] x) => (y) { a = Slice<starts=[1], ends=[50]>(x)  y = Concat<axis=0>(a, x) }", opset=9)
    assert TensorInfo(net, SIGNATURE, [{"x": normal(size)} for size in (2, 8)], {}).bounds("y")[1] == (113,)


def test_forms_of_a_graph_share_a_measured_shape_only_if_they_declare_it_alike():
    def shapes(text):
        return TensorInfo(network(text), SIGNATURE, [{"x": normal(2)}], {}, shared).shapes("y")

    shared = {"y": {}}
    assert shapes("(float[n] x) => (float[m] y) { y = Concat<axis=0>(x, x) }") == [(4,)]
    assert shapes("(float[n] x) => (float[m] y) { y = my.CannotRun(x) }") == [(4,)]
    assert shapes("(float[n] x) => (float[padded] y) { y = Concat<axis=0>(x, x, x) }") == [(6,)]
