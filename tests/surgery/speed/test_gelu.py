import numpy as np
import pytest

from onnxtrt.surgery.speed.gelu import approximate_gelu
from tests.graphs import network
from tests.surgery.speed.support import declines, fires

NUMBERS = {
    name: np.float32(value) for name, value in {"root": 2**0.5, "inverse": 0.5**0.5, "one": 1, "half": 0.5}.items()
}


def graph(body):
    return network(f"(float[4,64] x, float[4,64] z) => (float[4,64] y) {{ {body} }}", **NUMBERS)


@pytest.mark.parametrize(
    "body",
    [
        "y = Gelu(x)",
        "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        "d = Mul(inverse, x) e = Erf(d) a = Add(one, e) m = Mul(x, half) y = Mul(m, a)",
        "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(half, a) y = Mul(m, x)",
    ],
)
def test_every_spelling_becomes_the_tanh_form(body):
    assert fires(approximate_gelu, graph(body), tolerance=3e-4) == ["Gelu"]


@pytest.mark.parametrize(
    "body",
    [
        'y = Gelu<approximate="tanh">(x)',
        "d = Div(z, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        "e = Erf(x) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        "d = Div(x, root) e = Erf(d) a = Add(e, half) m = Mul(x, a) y = Mul(m, half)",
    ],
)
def test_other_functions_are_left(body):
    declines(approximate_gelu, graph(body))
