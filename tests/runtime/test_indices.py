"""An index outside its table: an error where the results go to the CPU, and marked results where they stay."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt import InputError, surgery
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery.indexing.guards import guard_for
from tests.capture.support import module
from tests.graphs import network, normal, proto

pytestmark = pytest.mark.filterwarnings("ignore:onnxtrt. there is no GPU")

ROWS = 50
TABLE = normal(ROWS, 4)
OUTSIDE = [ROWS, -ROWS - 3, 2**32 + 5, -(2**40)]
MARK = -(2**31 - 1)


class Lookups(nn.Module):
    """One kind of lookup for each column of `ids`. The Relu and the argmax would hide a NaN in a gathered row."""

    WRAPS = (False, False, False, True, True, True)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(ROWS, 4), nn.Linear(4, 16)

    def forward(self, ids, x):
        a, b, c, d, e, f = ids.unbind(1)
        rows = self.embed(a) + x.index_select(0, b) + x.gather(0, c[:, None]) + x[d] + x[e, a % 4][:, None]
        rows = rows + x.index_put((f[:1],), x[:1] * 2)[:2]
        return self.head(rows.relu()), rows.relu(), x[:2].argmax(-1)


class Running(nn.Embedding):
    def __init__(self):
        super().__init__(ROWS, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, ids):
        self.total += super().forward(ids).sum(0)
        return self.total * 2


def arguments(column=0, index=7, device="cpu"):
    ids = torch.arange(12).view(2, 6)
    ids[0, column] = index
    return ids.to(device), torch.from_numpy(TABLE).to(device)


def bad_calls(device="cpu"):
    for column, wraps in enumerate(Lookups.WRAPS):
        for index in OUTSIDE + [-1] * (not wraps):
            yield arguments(column, index, device)


def assert_works(fast, device="cpu"):
    for column, wraps in enumerate(Lookups.WRAPS):
        for index in [ROWS - 1] + [-1, -ROWS] * wraps:
            got, want = fast(*arguments(column, index, device)), Lookups()(*arguments(column, index))
            torch.testing.assert_close([item.cpu() for item in got], list(want), rtol=0, atol=5e-2)


def guarded(text, carried=None, **constants):
    original = network(text, table=TABLE, **constants)
    return surgery.operate(surgery.operate(original).network, [guard_for(original, carried or {})])


@pytest.fixture(scope="module", params=[None, "fp16"])
def fast(request):
    return onnxtrt.convert(Lookups().eval(), arguments(), precision=request.param)


def test_each_kind_of_lookup_keeps_its_own_rule_in_one_engine(fast):
    assert [segment.backend for segment in fast.report.segments] == ["tensorrt"]
    for call in bad_calls():
        with pytest.raises(InputError, match=r"outside the table of '\w+'.*test_indices\.py"):
            fast(*call)
    assert_works(fast)


def test_a_scalar_index_wraps_only_once_and_a_scatter_not_at_all():
    net = module(lambda self, x, i: x.index_add(0, i[1:], x[:1]) + x[i[0]])
    x = torch.from_numpy(TABLE)
    fast = onnxtrt.convert(net, (x, torch.tensor([1, 2])))
    torch.testing.assert_close(fast(x, torch.tensor([-1, 2])), net(x, torch.tensor([-1, 2])))
    for indices in [-ROWS - 2, 2], [1, -1]:
        with pytest.raises(InputError, match="outside the table"):
            fast(x, torch.tensor(indices))


def test_a_saved_model_checks_its_indices(fast, tmp_path):
    fast.save(tmp_path / "model.onnxtrt")
    fast.save(tmp_path / "model.onnx")
    for again in onnxtrt.load(tmp_path / "model.onnxtrt"), onnxtrt.convert(tmp_path / "model.onnx", arguments()):
        with pytest.raises(InputError, match="outside the table of 'embedding' in embed"):
            again(*arguments(0, -1))


def test_a_nan_that_comes_from_the_data_is_not_blamed_on_an_index(fast):
    ids, x = arguments()
    assert fast(ids, x * torch.nan)[0].isnan().all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["bool", "uint8"])
def test_a_model_whose_results_have_no_value_to_spare_raises(device, dtype):
    table = (TABLE[:, 0] > 0).astype(dtype)
    model = proto(f"(int64[2] ids) => ({dtype}[2] y) {{ y = Gather(table, ids) }}", table=table)
    fast = onnxtrt.convert(model, np.array([1, 2]))
    with pytest.raises(InputError, match="outside the table"):
        fast(torch.tensor([1, ROWS], device=device))
    assert fast(torch.tensor([0, -1], device=device))["y"].tolist() == table[[0, -1]].tolist()


@pytest.mark.parametrize(
    "lookup",
    [
        "y = Gather(table, ids)",
        "y = Gather<axis=-2>(x, ids)",
        "at = Unsqueeze(ids, one)  y = GatherND(x, at)",
        "low = Min(ids, big)  y = Gather(table, low)",
        "low = Clip(ids, least, big)  y = Gather(table, low)",
        """y = If(go) <then_branch = a () => (p) { p = Gather(table, ids) },
                       else_branch = b () => (q) { q = Gather(table, both) }>""",
        """y = Loop(two, go) <body = b (int64 i, bool c) => (d, row) {
            d = Identity(c)  id = Gather(ids, i)  row = Gather(table, id) }>""",
        "y = Scan(ids) <num_scan_inputs = 1, body = b (int64 id) => (row) { row = Gather(table, id) }>",
    ],
)
def test_results_are_marked_and_state_is_kept(lookup):
    text = f"""(int64[k] ids, float[n,4] x, bool go, int64 two, float[2,4] old)
        => (float[2,4] y, int64[2] best, float[2,4] new) {{
        {lookup}  best = ArgMax<axis=1, keepdims=0>(y)  new = Add(old, y) }}"""
    constants = {"one": [1], "big": np.int64(ROWS), "least": np.int64(-ROWS), "both": [0, 1]}
    run = Reference(guarded(text, {"new": "old"}, **constants).network).run
    feed = {"x": TABLE, "go": np.array(True), "two": np.array(2), "old": normal(2, 4)}
    good, bad = (run(feed | {"ids": np.array([3, index])}) for index in (-1, 2**32 + 5))
    np.testing.assert_array_equal(good["new"], feed["old"] + TABLE[[3, -1]])
    assert np.isnan(bad["y"]).all() and (bad["best"] == MARK).all()
    np.testing.assert_array_equal(bad["new"], feed["old"])


@pytest.mark.parametrize(
    "indices",
    [
        "at = Identity(last)",
        "size = Shape(ids)  end = Squeeze(size)  at = Range(zero, end, one)",
        "at = ArgMax<axis=0>(x)",
        "best, at = TopK<axis=0>(x, k)",
        "at = NonZero(ids)",
        "at = Clip(ids, zero, last)",
        "size = Shape(ids)  low = Min(ids, size)  at = Max(low, zero)",
        "some = Greater(ids, zero)  at = Cast<to=7>(some)",
    ],
)
def test_indices_that_are_known_to_be_in_range_cost_nothing(indices):
    text = f"(int64[n] ids, float[{ROWS}] x) => (y) {{ {indices}  y = Gather(x, at) }}"
    assert not guarded(text, zero=np.int64(0), one=np.int64(1), last=np.int64(ROWS - 1), k=[2]).rewrites


def test_an_argmax_over_more_classes_than_the_table_has_is_checked():
    assert guarded(f"(float[{ROWS + 1}] x) => (y) {{ at = ArgMax(x)  y = Gather(table, at) }}").rewrites


def test_wide_logits_get_no_pass_of_their_own():
    text = "(int64[2] ids) => (y) { h = Gather(table, ids)  p = MatMul(h, w)  y = Add(b, p) }"
    result = guarded(text, w=normal(4, 99), b=normal(99)).network
    assert [node.op_type for node in result.nodes][-3:] == ["Where", "MatMul", "Add"]
    assert np.isnan(Reference(result).run({"ids": np.array([0, ROWS])})["y"]).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_state_outlives_a_bad_call(device):
    model, ids = Running().eval().to(device), torch.tensor([1, 2], device=device)
    fast = onnxtrt.convert(model, ids)
    fast(ids)
    if device == "cpu":
        with pytest.raises(InputError, match="2 indices are outside"):
            fast(-ids)
    else:
        assert fast(-ids).isnan().all()
    model(ids)
    torch.testing.assert_close(fast(ids), model(ids), rtol=0, atol=1e-3)


@pytest.mark.gpu
def test_on_the_gpu_results_are_marked_without_a_synchronisation(fast, tmp_path):
    fast.save(tmp_path / "model.onnxtrt")
    calls = list(bad_calls("cuda"))
    for model in fast, onnxtrt.load(tmp_path / "model.onnxtrt"):
        assert_works(model, "cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = [model(*call) for call in calls]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for logits, rows, best in results:
            assert logits.isnan().all() and rows.isnan().all() and (best == MARK).all()
        assert_works(model, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
def test_on_the_gpu_an_onnx_gather_wraps_once_and_no_further(precision):
    model = proto("(int64[n] ids) => (float[n,4] y) { rows = Gather(table, ids)  y = Relu(rows) }", table=TABLE)
    fast = onnxtrt.convert(model, np.array([1, 2]), shapes={"ids": ((1,), (2,), (9,))}, precision=precision)
    for index in OUTSIDE:
        assert fast(torch.tensor([1, 2, index], device="cuda"))["y"].isnan().all()
    got = fast(torch.tensor([-1, -ROWS], device="cuda"))["y"]
    np.testing.assert_allclose(got.cpu(), TABLE[[-1, 0]].clip(0), atol=2e-2)


@pytest.mark.parametrize("image", [-1, 2])
def test_the_image_of_a_box_is_an_index_too(image):
    graph = network("(float[2,1,4,4] x, float[1,4] box, int64[1] i) => (float[1,1,1,1] y) { y = RoiAlign(x, box, i) }")
    guarded = Reference(surgery.operate(graph, [guard_for(graph, {})]).network)
    feed = {"x": normal(2, 1, 4, 4), "box": np.float32([[0, 0, 2, 2]])}
    assert np.isnan(guarded.run(feed | {"i": np.array([image])})["y"]).all()
    assert guarded.run(feed := feed | {"i": np.array([1])})["y"] == Reference(graph).run(feed)["y"]
