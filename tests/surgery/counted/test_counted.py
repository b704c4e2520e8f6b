"""The graph with fixed sizes against the original, both in ONNX Runtime."""

import numpy as np
import pytest

from onnxtrt import surgery
from onnxtrt.core.counts import INCOMPLETE, added_outputs, trimmed
from onnxtrt.ir.graph import static_shape
from onnxtrt.ir.serde import to_graph
from onnxtrt.reference import open_reference
from onnxtrt.surgery.counted import fix_filtered_sizes, with_counts
from tests.detections import chain, scene
from tests.graphs import network, normal

i64, f32 = np.int64, np.float32
CONSTANTS = dict(
    **{f"at{n}": i64([n]) for n in range(10)},
    rest=i64([-1]),
    end=i64([2**63 - 1]),
    back=i64([-3]),
    zero=i64(0),
    one=i64(1),
    two=i64(2),
    overlap=f32([0.3]),
    least=f32([0.5]),
    half=f32(0.5),
    fill=f32(-7),
    w=normal(4, 3),
)
KEEP = """picks = NonMaxSuppression(boxes, scores, end, overlap, least)  keep = Gather<axis=1>(picks, two)
    all = Squeeze(boxes, at0)  flat = Reshape(scores, rest)  b = Gather(all, keep)  s = Gather(flat, keep)
    n = Shape(keep)  count = Squeeze(n, at0)"""


def graph(body, output="float[] y", images=1, classes=1, boxes=20, **constants):
    head = f"(float[{images},{boxes},4] boxes, float[{images},{classes},{boxes}] scores)"
    return network(f"{head} => ({output}) {{ {body} }}", **CONSTANTS | constants)


def rewritten(original, rounds=24):
    outcome = surgery.operate(surgery.operate(original).network, [with_counts(rounds)])
    assert outcome.rewrites, outcome.declined
    result = surgery.operate(outcome.network).network
    assert not {"NonMaxSuppression", "NonZero", "Loop", "If"} & {node.op_type for node in result.nodes}
    assert all(static_shape(tensor) is not None for node in to_graph(result).nodes for tensor in node.outputs)
    return result


def run(fixed, feed):
    results = open_reference(fixed).run(feed)
    return trimmed(results, {name: results[name].tolist() for name in added_outputs(results)})


def assert_same(original, feeds, rounds=24):
    fixed = rewritten(original, rounds)
    for feed in feeds:
        want, got = open_reference(original).run(feed), run(fixed, feed)
        assert got.keys() == want.keys()
        for name in want:
            np.testing.assert_allclose(got[name], want[name], rtol=1e-5, atol=1e-5, strict=True)
    return fixed


def scenes(**sizes):
    """With some boxes above the threshold, with all, and with none."""
    feeds = [scene(seed=seed, **sizes) for seed in range(4)]
    return feeds + [feeds[0] | {"scores": feeds[0]["scores"] + shift} for shift in (1, -1)]


@pytest.mark.parametrize(("images", "classes", "boxes"), [(1, 1, 1), (1, 1, 90), (3, 1, 40), (1, 4, 30), (2, 3, 25)])
@pytest.mark.parametrize("operands", ["at3, overlap, least", "end, overlap", "at9", "at0, overlap"])
@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_picks_the_same_rows_in_the_same_order(images, classes, boxes, operands, centred):
    sizes = {"images": images, "classes": classes, "boxes": boxes}
    body = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, {operands})"
    assert_same(graph(body, "int64[k,3] y", **sizes), scenes(**sizes))


def test_flipped_and_empty_boxes_and_infinite_scores():
    feed = scene()
    feed["boxes"][0, :5] = feed["boxes"][0, :5, ::-1][:, [1, 0, 3, 2]]
    feed["boxes"][0, 5:8] = 3
    feed["scores"][0, 0, 9:12] = -np.inf, np.inf, -np.inf
    assert_same(graph("y = NonMaxSuppression(boxes, scores, end, overlap)", "int64[k,3] y"), [feed])


@pytest.mark.parametrize("length", [2, 23, 24, 25, 26, 27, 60])
def test_a_chain_is_resolved_or_reported(length):
    original = graph("y = NonMaxSuppression(boxes, scores, end, overlap)", "int64[k,3] y", boxes=60)
    feed = chain(length, 60)
    got = run(rewritten(original), feed)
    assert got is not None or length > 24
    assert got is None or np.array_equal(got["y"], open_reference(original).run(feed)["y"])
    assert got is None or length < 60
    assert_same(original, [feed], rounds=128)


def test_a_long_chain_does_not_matter_behind_the_rows_that_are_used():
    assert_same(graph(f"{KEEP} y = Slice(b, at0, at5)", boxes=60), [chain(60, 60)])


def test_more_candidates_than_the_engine_holds_are_reported_only_if_they_could_matter():
    original = graph(f"{KEEP} y = Slice(keep, at0, at9)", "int64[k] y", boxes=1500)
    spread = scene(boxes=1500)
    fixed = assert_same(original, [spread | {"scores": spread["scores"] + 1}])
    heaped = {
        "boxes": np.tile(f32([0, 0, 5, 5]), (1, 1500, 1)),
        "scores": np.linspace(2, 1, 1500, dtype=f32)[None, None],
    }
    heaped["boxes"][0, -1] += 100
    assert run(fixed, heaped) is None
    assert (
        run(fixed, spread | {"scores": np.ones((1, 1, 1500), f32)}) is None
    )  # which of the tied are looked at is open


FILTER = "m = Greater(s, high)  z = NonZero(m)  at = Transpose(z)  i = Reshape(z, rest)"
TAILS = {
    "first rows": "y = Slice(b, at0, at3)",
    "last rows": "y = Slice(b, back, end)",
    "all but the ends": "y = Slice(b, at1, rest)",
    "columns": "l, r = Split<axis=1, num_outputs=2>(b)  d = Sub(r, l)  y = Concat<axis=1>(d, l)",
    "flattened": "y = Reshape(b, rest)",
    "transposed": "t = Transpose(b)  y = Mul(t, s)",
    "pairs": "c = Unsqueeze(s, at1)  y = Sub(c, s)",
    "joined": "first = Slice(b, at0, at2)  y = Concat<axis=0>(first, all, b, first)",
    "largest": "m = ReduceMax<keepdims=0>(b)  y = Sub(b, m)",
    "summed": "y = ReduceSum(b, at0)",
    "divided by the count": "c = Cast<to=1>(n)  y = Div(b, c)",
    "summed from the back": "y = CumSum<reverse=1>(s, zero)",
    "a layer": "h = MatMul(b, w)  y = Softmax(h)",
    "numbered": "r = Range(zero, count, one)  y = Cast<to=1>(r)",
    "filled": "z = ConstantOfShape(n)  y = Add(z, s)",
    "expanded": "shape = Concat<axis=0>(at2, n)  y = Expand(s, shape)",
    "as many of another": "y = Slice(all, at0, n)",
    "worst few": "k = Min(n, at4)  y, where = TopK<largest=0>(s, k)",
    "filtered again": f"{FILTER}  y = GatherND(b, at)",
    "filtered in two dimensions": "m = Greater(b, high)  z = NonZero(m)  y = Cast<to=1>(z)",
    "assigned": f"{FILTER}  rows = Gather(b, i)  twice = Add(rows, rows)  y = ScatterND(b, at, twice)",
    "assigned to a fixed table": "at = Unsqueeze(keep, at1)  u = Neg(s)  y = ScatterND(flat, at, u)",
    "weighted over the rows": "y = Softmax<axis=0>(b)",
    "the best row": "r = Concat<axis=0>(b, all)  i = ArgMin<axis=0>(r)  y = Cast<to=1>(i)",
    "an element of each row": "i = ArgMax<axis=1>(b)  y = GatherElements<axis=1>(b, i)",
    "added to a fixed table": 'y = ScatterElements<reduction="add">(flat, keep, s)',
    "set in each row": "i = ArgMax<axis=1>(b)  u = Unsqueeze(s, at1)  y = ScatterElements<axis=1>(b, i, u)",
    "padded": "pads = Concat<axis=0>(at1, at0, at2, at1)  y = Pad(b, pads, fill)",
}


@pytest.mark.parametrize("tail", TAILS)
def test_what_follows_the_suppression(tail):
    assert_same(graph(f"{KEEP} {TAILS[tail]}", high=f32(0.8)), scenes())


def test_rows_that_are_padded_to_a_fixed_number_need_no_count():
    tail = "top = Slice(b, at0, at6)  m = Min(n, at6)  gap = Sub(at6, m)  p = Concat<axis=0>(at0, at0, gap, at0)"
    assert assert_same(graph(f"{KEEP} {tail} y = Pad(top, p)"), scenes()).output_names == ["y"]


def test_an_index_past_the_count_is_not_answered_from_the_padding():
    fixed = rewritten(graph(f"{KEEP} y = Gather(b, zero)"))
    assert INCOMPLETE in fixed.output_names
    assert run(fixed, scenes()[0]) is not None and run(fixed, scenes()[-1]) is None


@pytest.mark.parametrize(
    "tail", ["y = ReduceMean(b)", "y = ReduceProd(b)", "t = Transpose(b) y = Reshape(t, rest)", "y = Hardmax(b)"]
)
def test_a_graph_that_would_notice_the_padding_is_left_alone(tail):
    plain = surgery.operate(graph(f"{KEEP} {tail}")).network
    outcome = surgery.operate(plain, [with_counts(24)])
    assert [node.name for node in outcome.network.nodes] == [node.name for node in plain.nodes]
    assert "has no form with fixed sizes" in next(iter(outcome.declined.values()))


@pytest.mark.parametrize(("width", "is_cheap"), [(8, True), (2048, False)])
def test_a_filter_alone_is_padded_only_where_that_costs_little(width, is_cheap):
    text = f"""(float[4096,{width}] x, bool[4096] m) => (float[] y)
        {{ z = NonZero(m)  at = Transpose(z)  rows = GatherND(x, at)  h = MatMul(rows, w)  y = ReduceMax(h) }}"""
    plain = surgery.operate(network(text, w=normal(width, width))).network
    outcome = surgery.operate(plain, [fix_filtered_sizes])
    assert bool(outcome.rewrites) == is_cheap
    assert is_cheap or "slower" in next(iter(outcome.declined.values()))
