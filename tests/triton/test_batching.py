import numpy as np
import pytest

from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.ir.padding import analysed
from onnxtrt.triton.batching import why_not_batched
from tests.graphs import network, normal

PLACES = "s = Shape(x)  n = Gather(s, zero)  r = Range(zero, n, step)  c = Unsqueeze(r, one)"


def obstacle(body, low=1):
    constants = {"zero": np.int64(0), "step": np.int64(1), "one": np.int64([1]), "first": np.int64([0])}
    graph = network(f"(float[n,8] x) => (float[?,?] y) {{ {body} }}", w=normal(8, 8), **constants)
    signature = Signature((TensorSpec("x", "float32", (low, 8), (2, 8), (8, 8), ("n", None)),))
    return why_not_batched(analysed(graph, {"x": ["n", 8]}, {"n": (low, 8)}), signature)


@pytest.mark.parametrize(
    "body",
    ["p = MatMul(x, w)  y = Softmax(p)", "y = CumSum(x, step)", f"{PLACES}  y = Gather(x, r)"],
)
def test_independent_rows_are_batched(body):
    assert obstacle(body) is None
    assert "does not begin at 1" in obstacle(body, low=2)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "y = CumSum(x, zero)",  # padding this is exact, yet each row sees those before it
        "t = ReduceSum(x, first)  y = Add(x, t)",
        "t = Gather(x, zero)  y = Sub(x, t)",
        "y = Transpose(x)",
        "t = Transpose(x)  y = MatMul(x, t)",
        f"{PLACES}  f = Cast<to=1>(c)  y = Add(x, f)",
        f"{PLACES}  f = Cast<to=1>(n)  y = Div(x, f)",
        f"{PLACES}  t = Gather(w, r)  y = Add(x, t)",
        f"{PLACES}  both = Concat<axis=1>(c, c)  d = GatherND(x, both)  y = Unsqueeze(d, one)",
    ],
)
def test_rows_that_see_each_other_or_their_place_are_not(body):
    assert obstacle(body)
