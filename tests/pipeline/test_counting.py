import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import onnxtrt
from onnxtrt.fx.flops import FlopCounter
from onnxtrt.pipeline.counting.graph import node_flops
from tests.graphs import network, normal, proto

PRODUCT = 2 * 32**3  # of two 32x32 matrices


@torch.library.custom_op("counting::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x @ x @ x


cube.register_fake(torch.empty_like)


def counted(function, *args):
    with torch.no_grad(), FlopCounter() as counter:
        function(*args)
    return counter.flops


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("make", "shape", "matrix_flops"),
    [
        (lambda: nn.Linear(32, 32), (32, 32), PRODUCT),
        (lambda: nn.Conv1d(32, 32, 1), (1, 32, 32), PRODUCT),
        (lambda: lambda x: functional.scaled_dot_product_attention(x, x, x), (1, 3, 32, 32), 3 * 2 * PRODUCT),
        (lambda: nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval(), (1, 32, 32), 8 * PRODUCT),
        (lambda: nn.LSTM(32, 32), (32, 1, 32), 8 * PRODUCT),
        (lambda: nn.GRU(32, 32), (32, 1, 32), 6 * PRODUCT),
        (lambda: cube, (32, 32), 2 * PRODUCT),
    ],
)
def test_pytorch_s_products_are_counted_in_whatever_kernel_they_run(make, shape, matrix_flops, mode):
    with mode():
        assert matrix_flops <= counted(make(), torch.ones(shape)) < 1.25 * matrix_flops


def test_elementwise_operators_count_their_elements_and_views_nothing():
    assert counted(lambda x: x.view(-1).tanh().sum(), torch.ones(4, 5)) == 40
    assert counted(lambda x: x.is_set_to(x), torch.ones(4, 5)) == 0
    assert counted(functional.embedding, torch.tensor([1, 2]), torch.ones(1000, 5)) == 10


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_product_counts_the_elements_that_are_stored(layout):
    assert counted(torch.sparse.mm, torch.ones(32, 32).triu().to_sparse(layout=layout), torch.ones(32, 32)) == (
        pytest.approx(PRODUCT / 2, rel=0.1)
    )


def test_pytorch_s_control_flow_counts_what_runs():
    x, operators = torch.eye(32), torch.ops.higher_order
    assert counted(operators.cond, False, lambda x: (x + 1,), lambda x: (x @ x,), (x,)) == PRODUCT
    steps = counted(operators.while_loop, lambda i, x: i < 3, lambda i, x: (i + 1, x @ x), (torch.tensor(0), x), ())
    assert steps == pytest.approx(3 * PRODUCT, rel=0.01)


BRANCHES = (
    "then_branch = a () => (float[n,32] p) { p = MatMul(x, w) }, else_branch = b () => (float[n,32] q) { q = Neg(x) }"
)
LOOP = """body = b (int64 i, bool c, float[n,32] h) => (bool d, float[n,32] g) {
    g = MatMul(h, w)  d = Less(i, last) }"""
NESTED = f"""body = l (int64 i, bool c, float[n,32] h) => (bool d, float[n,32] g) {{
    g = If<{BRANCHES}>(yes)  d = Identity(c) }}"""
SCAN = """num_scan_inputs = 1, body = b (float[n,32] h, float[32] row) => (float[n,32] g) { g = MatMul(h, w) }"""


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (f"If<{BRANCHES}>(yes)", PRODUCT),
        (f"If<{BRANCHES}>(no)", 32 * 32),
        (f"Loop<{LOOP}>(many, yes, x)", 5 * PRODUCT),
        (f"Loop<{LOOP}>(many, no, x)", 32 * 32),
        (f"Loop<{NESTED}>(last, yes, x)", 4 * PRODUCT),
        (f"Scan<{SCAN}>(x, w)", 32 * PRODUCT),
    ],
    ids=["then", "else", "loop that ends early", "loop that never starts", "nested", "scan"],
)
def test_a_body_counts_as_often_as_it_runs(node, expected):
    constants = {"w": normal(32, 32) / 8, "yes": True, "no": False, "many": np.int64(99), "last": np.int64(4)}
    graph = network(f"(float[n,32] x) => (float[n,32] y) {{ y = {node} }}", **constants)
    assert node_flops(graph, {"x": (32, 32)}, {"x": normal(32, 32)}, {}) == [pytest.approx(expected, rel=0.01)]


def test_a_loop_outside_tensorrt_lowers_the_fraction_by_its_body():
    body = """b (int64 i, bool c, float[32,32] h) => (bool d, float[32,32] g) {
        p = MatMul(h, w)  e = Det(p)  s = Tanh(e)  g = Add(p, s)  d = Identity(c) }"""
    text = f"(float[32,32] x, int64 n) => (float[32,32] y) {{ a = MatMul(x, w)  y = Loop<body = {body}>(n, yes, a) }}"
    model = proto(text, w=normal(32, 32) / 32, yes=True)
    report = onnxtrt.convert(model, {"x": normal(32, 32), "n": np.array(9)}).report
    assert report.tensorrt_share == pytest.approx(0.1, abs=0.01)


def test_an_operator_that_stays_in_pytorch_counts_what_it_computes():
    class Net(nn.Linear):
        def forward(self, x):
            return cube(super().forward(x))

    report = onnxtrt.convert(Net(32, 32).eval(), torch.randn(32, 32)).report
    assert report.tensorrt_share == pytest.approx(1 / 3, abs=0.01)


class Hosted(nn.Module):
    """Three products in an engine and two in Python, for an input that leaves the other engine idle."""

    def __init__(self):
        super().__init__()
        self.often, self.never = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        if x.cpu().numpy().sum() < 0:
            return self.never(x)
        for _ in range(3):
            x = self.often(x)
        x = x[None, None]
        return functional.scaled_dot_product_attention(x, x, x)[0, 0]


def test_the_python_around_engines_counts_and_a_part_counts_once_for_each_call():
    torch.manual_seed(0)
    fast = onnxtrt.convert(Hosted().eval(), torch.rand(32, 32), shapes={"x": ((1, 32), (8, 32), (40, 32))})
    flops = {segment.part: segment.flops for segment in fast.report.segments}
    assert flops == pytest.approx({"": 2 * PRODUCT, "often": 3 * PRODUCT, "never": 0}, rel=0.05)
    assert any("does not run these engines" in note and "never" in note for note in fast.report.notes)

    x = torch.rand(50, 32, device="cpu")
    with pytest.warns(RuntimeWarning, match="'often' runs in PyTorch") as caught:
        fast(x), fast(x)
    assert sum("runs in PyTorch" in str(warning.message) for warning in caught) == 1
