"""Masked attention stays fused and in half precision, and gives the same softmax for every mask."""

import numpy as np
import pytest

from tests.graphs import normal
from tests.precision.support import LOWEST, build, convert, network, types

SELECTED = {
    "selection": "t = Where(visible, s, huge)",
    "inverted selection": "hidden = Not(visible) t = Where(hidden, huge, s)",
    "sum": "m = Where(visible, zero, huge) t = Add(s, m)",
    "sum after a bias": "m = Where(visible, zero, huge) b = Add(s, bias) t = Add(m, b)",
    "constant": "t = Add(s, causal)",
}
ADDED = {
    "product": "f = Cast<to=1>(visible) g = Sub(one, f) m = Mul(g, huge) t = Add(s, m)",
    "moderate": "f = Cast<to=1>(visible) g = Sub(one, f) m = Mul(g, moderate) t = Add(s, m)",
    "moderate selection": "m = Where(visible, zero, moderate) t = Add(s, m)",
    "inside a bias": "m = Where(visible, zero, huge) b = Add(bias, m) t = Add(s, b)",
    "two masks": "m = Where(visible, zero, huge) b = Add(s, causal) t = Add(b, m)",
    "constant with an empty row": "t = Add(s, strict)",
}


def attention(masking, mask_input="bool[1,1,32,32] visible"):
    return network(
        f"""(float[1,2,32,32] q, float[1,2,32,32] k, {mask_input}) => (float[1,2,32,32] y) {{
        s = MatMul(q, k) {masking} p = Softmax(t) y = MatMul(p, k) }}""",
        huge=LOWEST,
        moderate=np.float32(-1e4),
        zero=np.float32(0),
        one=np.float32(1),
        bias=normal(1, 2, 32, 32, seed=3),
        causal=np.triu(np.full((32, 32), LOWEST), 1),
        strict=np.triu(np.full((32, 32), LOWEST)),
    )


DATA = {"q": normal(1, 2, 32, 32) / 2, "k": normal(1, 2, 32, 32, seed=1)}
ALL = np.ones((1, 1, 32, 32), bool)
SOME = (normal(1, 1, 32, 32) > 0) & (np.arange(32) % 5 > 0)[:, None]  # every fifth row sees nothing


@pytest.mark.parametrize(("name", "tolerance"), [("fp16", 5e-3), ("bf16", 5e-2)])
@pytest.mark.parametrize("form", SELECTED | ADDED)
def test_a_mask_unseen_in_the_sample_gives_the_same_result(form, name, tolerance):
    result = convert(attention((SELECTED | ADDED)[form]), name, **DATA, visible=ALL)
    assert result.error(**DATA, visible=SOME) < tolerance
    assert not {"s", "y"} & result.kept
    assert (types(result.lowered)["p"] == "float32") == (form in ADDED)


@pytest.mark.parametrize("form", ["sum", "constant", "product"])
def test_tensorrt_fuses_the_attention(form):
    result = convert(attention((SELECTED | ADDED)[form]), **DATA, visible=SOME)
    assert b"_gemm_mha" in build(result.lowered).data


def test_an_additive_mask_that_is_an_input_may_be_zero_in_the_sample():
    result = convert(attention("t = Add(s, m)", "float[1,1,32,32] m"), **DATA, m=np.zeros(ALL.shape, np.float32))
    assert result.error(**DATA, m=np.where(SOME, 0, LOWEST).astype(np.float32)) < 5e-3
    assert result.kept == {"t", "p"}
