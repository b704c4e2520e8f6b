import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxtrt.core.signature import evaluate
from onnxtrt.ir.analysis.formulas import Formulas, Size, spelled
from onnxtrt.ir.analysis.polynomial import Bounded
from onnxtrt.ir.serde import to_graph
from onnxtrt.reference import open_reference
from tests.graphs import network


def built(body):
    return network(f"(float[n,1,h] x) => (float[?,?,?] y) {{ {body} }}", opset=22, k=np.ones((1, 1, 3), np.float32))


def sizes(graph, h=64):
    graph = to_graph(graph)
    formulas = Formulas(graph, {Bounded("n", 1, 8): Size("n", 2), Bounded("h", 40, 200): Size("h", h)})
    return spelled(formulas.of("y")), formulas.of("y")


LAYERS = st.builds(
    "{}, strides=[{}], pads=[{},{}]>({}".format,
    st.sampled_from(["Conv<dilations=[2]", "Conv<group=1", "ConvTranspose<group=1"]),
    *[st.integers(1, 3), st.integers(0, 1), st.integers(0, 1)],
    st.just("@, k)"),
) | st.builds(
    "MaxPool<kernel_shape=[{}], strides=[{}], pads=[{},{}], ceil_mode={}>(@)".format,
    *[st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.integers(0, 1), st.integers(0, 1)],
)


@given(st.lists(LAYERS, min_size=1, max_size=3))
def test_a_formula_gives_the_size_that_a_run_does(layers):
    names = ["x", "a", "b"][: len(layers)]
    lines = (f"{y} = {layer.replace('@', x)}" for x, y, layer in zip(names, [*names[1:], "y"], layers, strict=True))
    graph = built("  ".join(lines))
    reference = open_reference(graph)
    for h in range(100, 107):
        text, values = sizes(graph, h)
        real = reference.run({"x": np.zeros((2, 1, h), np.float32)})["y"].shape
        assert tuple(evaluate(x, {"n": 2, "h": h}) for x in text[1:-1].split(", ")) == tuple(map(int, values)) == real


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("a = Conv<strides=[2], pads=[1,1]>(x, k)  b = Conv<pads=[1,1]>(a, k)  y = Add(a, b)", "[n, 1, (h + 1) // 2]"),
        ('a = Conv<strides=[4], auto_pad="SAME_UPPER">(x, k)  y = Concat<axis=2>(a, x)', "[n, 1, ((h + 3) // 4) + h]"),
        ("a = Concat<axis=2>(x, x)  y = Flatten<axis=0>(a)", "[1, 2 * h * n]"),
        ("y = NonZero(x)", "[3, ?]"),
    ],
)
def test_how_formulas_read(body, text):
    assert sizes(built(body))[0] == text
