"""Which dimensions may be padded. Every verdict is confirmed by running the graph with and without padding."""

import numpy as np
import pytest

from onnxtrt import surgery
from onnxtrt.ir.padding import analysed, find_padding
from onnxtrt.reference import open_reference
from tests.graphs import from_proto, proto

RANGES = {"b": (1, 8), "t": (1, 16)}
REAL, LARGER = {"b": 3, "t": 6}, {"b": 5, "t": 10}
INPUTS = {
    "x": ("float", ["b", "t", 4]),
    "ids": ("int64", ["b", "t"]),
    "mask": ("int64", ["b", "t"]),
    "bias": ("float", ["b", 1, "t"]),
    "ignored": ("bool", ["b", "t"]),
    "lengths": ("int64", ["b"]),
}
_rng = np.random.default_rng(0)
CONSTANTS = {
    **{name: np.int64(value) for name, value in {"i0": 0, "i1": 1, "last": -1}.items()},
    **{f"a{value}".replace("-", "_"): np.array([value]) for value in (-1, 0, 1, 2, 4)},
    **{name: np.float32(value) for name, value in {"f0": 0, "f1": 1, "mild": -3, "low": -1e4, "ninf": -np.inf}.items()},
    "lowest": np.finfo(np.float32).min,
    "none": np.int32(0),
    "start": np.array([-(2**62)]),
    "flat": np.array([-1, 4]),
    "zeros2": np.array([0, 0]),
    "axes2": np.array([0, 1]),
    "w": _rng.standard_normal((4, 4), np.float32),
    "gain": np.ones(4, np.float32),
    "table": _rng.standard_normal((20, 4), np.float32),
    "kernel": _rng.standard_normal((4, 4, 3), np.float32),
    "lower": np.tri(16, dtype=bool),
    "upper": np.tri(16, dtype=bool).T.copy(),
}

SIZES = "B = Shape<end=1>(x) T = Shape<start=1,end=2>(x) n = Squeeze(T) steps = Range(i0, n, i1) "
SCORES = "q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) "
KEYS = "keys = Unsqueeze(mask, a1) seen = Cast<to=9>(keys) shown = Cast<to=1>(keys) "
WEIGHTS = "column = Unsqueeze(mask, a2) m = Cast<to=1>(column) "
ATTEND = " p = Softmax(logits) y = MatMul(p, x)"
WITHOUT_NAN = " p = Softmax(logits) bad = IsNaN(p) good = Where(bad, f0, p) y = MatMul(good, x)"
GUARDED = (
    "add = Where(seen, f0, lowest) logits = Add(s, add) p = Softmax(logits) mixed = MatMul(p, x) "
    "flags = Cast<to=6>(seen) most = ReduceMax(flags, a_1) sees = Greater(most, none) "
    "y = Where(sees, mixed, f0)"
)
ORDER = SIZES + SCORES + "rows = Unsqueeze(steps, a1) "
STORED = (
    SIZES + SCORES + "ends = Concat<axis=0>(T, T) seen = Slice({}, zeros2, ends, axes2) logits = Where(seen, s, low)"
)
CHANNELS = "c = Transpose<perm=[0,2,1]>(x) "

# The nodes, and the dimensions that may be padded. With "!", only if the first token of each row is visible.
CASES = {
    "layers": ("h = MatMul(x, w) g = Gelu(h) y = LayerNormalization(g, gain)", "bt"),
    "merged and restored": ("s = Shape(x) f = Reshape(x, flat) h = Gemm(f, w) y = Reshape(h, s)", "bt"),
    "merged and restored the other way": (
        SIZES + "f = Reshape(x, flat) s = Concat<axis=0>(T, B, a4) h = Reshape(f, s) y = Transpose<perm=[1,0,2]>(h)",
        "",
    ),
    "left merged": ("y = Reshape(x, flat)", ""),
    "mean of the rows": ("y = ReduceMean(x, a0)", "t"),
    "mean of the tokens": ("y = ReduceMean(x, a1)", "b"),
    "sum of zeros": ("h = MatMul(x, w) y = ReduceSum(h, a1)", "bt"),
    "sum after a bias": ("h = Add(x, gain) y = ReduceSum(h, a1)", "b"),
    "division by the size": (SIZES + "f = Cast<to=1>(B) y = Div(x, f)", "t"),
    "the size as a result": (SIZES + "y = Identity(T)", "b"),
    "first token": ("y = Gather<axis=1>(x, i0)", "bt"),
    "last token": ("y = Gather<axis=1>(x, last)", "b"),
    "a token picked in each row": (
        SIZES + "count = Squeeze(B) each = Range(i0, count, i1) best = ArgMax<axis=1,select_last_index=1>(mask) "
        "zero = Mul(best, i0) r = Unsqueeze(each, a1) row = Add(r, zero) both = Concat<axis=1>(row, zero) "
        "picked = GatherND(x, both) f = Cast<to=1>(best) number = Cast<to=1>(n) g = Div(f, number) y = Add(picked, g)",
        "b",
    ),
    "first row": ("y = Slice(x, a0, a1, a0)", "bt"),
    "flip": ("y = Slice(x, a_1, start, a1, a_1)", "b"),
    "twice the tokens": ("y = Concat<axis=1>(x, x)", "b"),
    "running sum": ("y = CumSum(x, i1)", "bt"),
    "running sum from the end": ("h = Add(x, f1) y = CumSum<reverse=1>(h, i1)", "b"),
    "convolution": (CHANNELS + "h = Add(c, f1) y = Conv<pads=[1,1]>(h, kernel)", "b"),
    "pool": (CHANNELS + "y = AveragePool<kernel_shape=[3],pads=[1,1]>(c)", "b"),
    "instance norm": (CHANNELS + "y = InstanceNormalization(c, gain, gain)", "b"),
    "batch statistics": ("mean = ReduceMean(x, axes2) y = Sub(x, mean)", ""),
    "stored statistics": (CHANNELS + "y = BatchNormalization(c, gain, gain, gain, gain)", "bt"),
    "softmax over the rows": ("y = Softmax<axis=0>(x)", "t"),
    "largest token": ("e = Cos(x) y = ReduceMax(e, a1)", "b"),
    "positions": (SIZES + "e = Gather(table, steps) y = Add(x, e)", "bt"),
    "positions from the end": (SIZES + "back = Sub(n, steps) e = Gather(table, back) y = Add(x, e)", "b"),
    "start of a table": (SIZES + "e = Slice(table, a0, T, a0) y = Add(x, e)", "bt"),
    "end of a table": (SIZES + "from = Neg(T) to = Neg(start) e = Slice(table, from, to, a0) y = Add(x, e)", "b"),
    "masked mean": (
        WEIGHTS + "e = Gather(table, ids) h = Mul(e, m) s = ReduceSum(h, a1) c = ReduceSum(m, a1) y = Div(s, c)",
        "bt",
    ),
    "masked sum of infinities": (
        WEIGHTS + "d = Gather(table, ids) r = Div(d, m) h = Mul(r, m) y = ReduceSum(h, a1)",
        "b",
    ),
    "masked maximum": (
        WEIGHTS + "e = Gather(table, ids) c = Cast<to=9>(m) h = Where(c, e, lowest) y = ReduceMax(h, a1)",
        "bt",
    ),
    "attention without a mask": (SCORES + "logits = Identity(s)" + ATTEND, "b"),
    "mask of minus infinity": (SCORES + KEYS + "logits = Where(seen, s, ninf)" + WITHOUT_NAN, "bt"),
    "mask of the lowest float": (SCORES + KEYS + "logits = Where(seen, s, lowest)" + ATTEND, "bt!"),
    "mask of -10000": (SCORES + KEYS + "h = Sub(f1, shown) add = Mul(h, low) logits = Add(s, add)" + ATTEND, "bt!"),
    "mask too weak": (SCORES + KEYS + "h = Sub(f1, shown) add = Mul(h, mild) logits = Add(s, add)" + ATTEND, "b"),
    "mask on the queries": (SCORES + WEIGHTS + "c = Cast<to=9>(m) logits = Where(c, s, low)" + ATTEND, "b"),
    "additive mask": (SCORES + "logits = Add(s, bias)" + ATTEND, "bt"),
    "true hides": (SCORES + "c = Unsqueeze(ignored, a1) logits = Where(c, ninf, s)" + WITHOUT_NAN, "bt"),
    "empty rows give zeros": (SCORES + KEYS + GUARDED, "bt"),
    "hidden values are NaN": (
        SCORES + KEYS + WEIGHTS + "logits = Where(seen, s, ninf) p = Softmax(logits) v = Div(x, m) y = MatMul(p, v)",
        "b",
    ),
    "mask from lengths": (
        SIZES + SCORES + "l = Unsqueeze(lengths, a1) c = Less(steps, l) seen = Unsqueeze(c, a1) "
        "logits = Where(seen, s, ninf)" + ATTEND,
        "b",
    ),
    "causal": (ORDER + "seen = LessOrEqual(steps, rows) logits = Where(seen, s, lowest)" + ATTEND, "bt"),
    "looking ahead": (ORDER + "seen = GreaterOrEqual(steps, rows) logits = Where(seen, s, lowest)" + ATTEND, "b"),
    "causal but for one": (
        ORDER + "next = Add(rows, i1) seen = LessOrEqual(steps, next) logits = Where(seen, s, lowest)" + ATTEND,
        "b",
    ),
    "triangle": (
        SCORES + "shape = Shape(s) all = Expand(ninf, shape) add = Trilu(all, i1) logits = Add(s, add)" + ATTEND,
        "bt",
    ),
    "stored causal mask": (STORED.format("lower") + ATTEND, "bt"),
    "stored mask that looks ahead": (STORED.format("upper") + ATTEND, "b"),
    "causal Attention": ("y = Attention<is_causal=1,q_num_heads=2,kv_num_heads=2>(x, x, x)", "bt"),
    "Attention": ("h = Add(x, f1) y = Attention<q_num_heads=2,kv_num_heads=2>(h, h, h)", "b"),
    "products of tokens": ('h = Add(x, f1) y = Einsum<equation="btc,btd->bcd">(h, h)', "b"),
    "count of a special id": ("c = Equal(ids, i0) f = Cast<to=1>(c) y = ReduceSum(f)", "bt"),
    "unknown operator": ("h = Add(x, f1) y = Hardmax<axis=1>(h)", "?"),
    "random numbers": ("r = RandomNormalLike<seed=1.0>(x) y = Add(x, r)", "?"),
}


def make_feed(names, first_is_visible):
    """The masks have a hole and, unless the first token must be visible, an empty row."""
    rng = np.random.default_rng(1)
    mask = np.array([[1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0], [first_is_visible, 0, 0, 0, 0, 0]])
    values = {
        "x": rng.standard_normal((3, 6, 4), np.float32),
        "ids": rng.integers(0, 20, (3, 6)),
        "mask": mask,
        "bias": np.where(mask, 0, -1e4).astype(np.float32)[:, None],
        "ignored": mask == 0,
        "lengths": np.array([6, 2, 9]),
    }
    return {name: values[name] for name in names}


def prepared(nodes):
    words = set(nodes.replace("(", " ").replace(")", " ").replace(",", " ").split())
    inputs = {name: entry for name, entry in INPUTS.items() if name in words}
    declared = ", ".join(f"{dtype}[{','.join(map(str, shape))}] {name}" for name, (dtype, shape) in inputs.items())
    model = proto(f"({declared}) => (float y) {{ {nodes} }}", 23, **{k: v for k, v in CONSTANTS.items() if k in words})
    model.graph.output[0].ClearField("type")
    network = surgery.operate(from_proto(model), []).network
    shapes = {name: shape for name, (_, shape) in inputs.items()}
    return network, shapes, find_padding(analysed(network, shapes, RANGES), make_feed(shapes, True))


def is_unchanged(network, shapes, feed, dimensions, fill):
    reference = open_reference(network)
    padded = {
        name: np.pad(
            array,
            [(0, LARGER[size] - REAL[size] if size in dimensions else 0) for size in shapes[name]],
            constant_values=fill.get(name, 0),
        )
        for name, array in feed.items()
    }
    want, got = reference.run(feed)["y"], reference.run(padded)["y"]
    trims = zip(got.shape, want.shape, strict=True)
    if not all(new == old or (old, new) in [(REAL[size], LARGER[size]) for size in dimensions] for new, old in trims):
        return False
    return np.allclose(got[tuple(map(slice, want.shape))], want, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_what_padding_shows(name):
    nodes, expected = CASES[name]
    network, shapes, verdict = prepared(nodes)
    if "?" in expected:
        assert not verdict.exact and "not known to keep the padding apart" in verdict.reasons["t"]
        return
    assert "".join(verdict.exact) + "!" * bool(verdict.first) == expected, verdict.reasons
    feed = make_feed(shapes, first_is_visible=bool(verdict.first))
    assert is_unchanged(network, shapes, feed, verdict.exact, verdict.fill)
    if verdict.first:
        assert verdict.first == {"mask": (1, 1, 1)}
        assert not is_unchanged(network, shapes, make_feed(shapes, False), verdict.exact, verdict.fill)
    if "mask" in feed and verdict.reasons:
        feed["mask"][:] = 1
    for dimension in verdict.reasons:
        assert not is_unchanged(network, shapes, feed, [dimension], verdict.fill)


def test_the_fill_is_the_value_that_hides():
    assert prepared(CASES["additive mask"][0])[2].fill == {"x": 0, "bias": -np.inf}
    assert prepared(CASES["true hides"][0])[2].fill == {"x": 0, "ignored": 1}
    assert prepared(CASES["count of a special id"][0])[2].fill == {"ids": 1}


def test_the_reason_names_the_node_that_stands_in_the_way():
    assert "ReduceMean" in prepared(CASES["mean of the tokens"][0])[2].reasons["t"]
    assert prepared(CASES["division by the size"][0])[2].reasons["b"].startswith("Div")
