"""Whatever type lowering gives an operator, TensorRT builds it."""

import numpy as np
import pytest

from onnxtrt.precision import Assignment, kinds, lower
from tests.graphs import normal
from tests.precision.support import build, error, network

PLAIN = sorted(kinds.ACTIVATIONS - {"PRelu", "HardSwish"})
EACH = " ".join(f"of{op} = {op}(x)" for op in PLAIN)
BODIES = {
    "activations": f"{EACH} s = Sum(of{', of'.join(PLAIN)}) y = PRelu(s, slope)",
    "gates": "m = Mish(x) h = HardSwish(m) y = MatMul(h, x)",
    "arithmetic": "a = Abs(x) b = Add(a, two) c = Sqrt(b) d = Reciprocal(c) e = Pow(d, two) f = Sign(x) y = Mean(e, f)",
    "poolings": """a = MaxPool<kernel_shape=[1,1]>(x) b = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>(a)
        c = GlobalAveragePool(x) d = GlobalMaxPool(x) y = Sum(b, c, d)""",
    "norms": """a = InstanceNormalization(x, v, v) b = BatchNormalization(a, v, v, v, positive)
        c = LayerNormalization(b, v) y = LogSoftmax(c)""",
    "products": 'a = ConvTranspose(x, w) b = Conv(a, w) y = Einsum<equation="abcd,abde->abce">(b, x)',
    "reductions": """a = ReduceL1(x, last) b = ReduceMin(x, last) c = CumSum(x, one) d, i = TopK(x, k)
        y = Sum(a, b, c, d)""",
    "movements": """a = SpaceToDepth<blocksize=2>(x) b = DepthToSpace<blocksize=2>(a) c = Trilu(b)
        d = Pad<mode="reflect">(c, sides) y = Resize<mode="linear">(d, , , size)""",
    "decisions": "a = Relu(x) b = IsNaN(a) c = IsInf(a) d = Or(b, c) y = Where(d, two, a)",
}


@pytest.mark.parametrize(("name", "tolerance"), [("fp16", 1e-2), ("bf16", 5e-2)])
@pytest.mark.parametrize("family", BODIES)
def test_each_family_builds_in_each_half_type(family, name, tolerance):
    net = network(
        f"(float[1,8,8,8] x) => (float[1,8,8,8] y) {{ {BODIES[family]} }}",
        slope=normal(8, 1, 1),
        two=np.float32(2),
        v=normal(8),
        positive=normal(8) ** 2 + 1,
        w=normal(8, 8, 3, 3),
        last=[-1],
        one=np.int64(1),
        k=[1],
        sides=[0, 0, 1, 1] * 2,
        size=[1, 8, 8, 8],
    )
    lowered = lower(net, Assignment(name))
    build(lowered)
    assert 0 < error(net, lowered, {"x": normal(1, 8, 8, 8)}) < tolerance
