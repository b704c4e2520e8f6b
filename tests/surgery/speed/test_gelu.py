import numpy as np
import pytest

from onnxtrt.surgery.speed.gelu import approximate_gelu, gate_gelu_by_sigmoid, recognise_tanh_gelu
from tests.graphs import network
from tests.surgery.speed.support import declines, fires

NUMBERS = {
    name: np.float32(value) for name, value in {"root": 2**0.5, "inverse": 0.5**0.5, "one": 1, "half": 0.5}.items()
}
CUBIC = {"three": np.float32(3), "k": np.float32(0.044715), "c": np.float32(0.7978846)}


def graph(body):
    return network(f"(float[4,64] x, float[4,64] z) => (float[4,64] y) {{ {body} }}", **NUMBERS, **CUBIC)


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


@pytest.mark.parametrize(
    "cubic",
    [
        "p = Pow(x, three) q = Mul(p, k) s = Add(x, q) u = Mul(s, c)",
        "p = Mul(k, x) q = Mul(p, x) s = Add(one, q) r = Mul(x, c) u = Mul(r, s)",
    ],
)
def test_the_tanh_form_is_recognised_only_with_its_own_constants(cubic):
    body = f"{cubic} t = Tanh(u) a = Add(t, one) m = Mul(x, half) y = Mul(m, a)"
    assert fires(recognise_tanh_gelu, graph(body)) == ["Gelu"]
    declines(recognise_tanh_gelu, graph(body.replace("k", "half")))


def test_only_the_tanh_form_is_written_with_a_sigmoid():
    assert "Sigmoid" in fires(gate_gelu_by_sigmoid, graph('y = Gelu<approximate="tanh">(x)'))
    declines(gate_gelu_by_sigmoid, graph("y = Gelu(x)"))
