"""Texts that share the rows of an engine. Attention here is sharp, so a token of another text would show."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onnxtrt
from onnxtrt.ir.padding import analysed, find_padding
from onnxtrt.ir.padding.packing import find_body
from onnxtrt.pipeline import profiles
from onnxtrt.pipeline.profiles import dimensions, packed
from onnxtrt.reference import open_reference
from onnxtrt.runtime.packing import best_fit
from onnxtrt.surgery.packing import pack
from tests.graphs import from_proto, normal, proto

SPAN = (1, 2), (4, 8), (6, 16)
SHAPES = {"ids": SPAN, "mask": SPAN}
CONSTANTS = {
    "table": normal(30, 8),
    "places": normal(16, 8, seed=1),
    "w": normal(8, 8) / 2,
    "v": normal(8, 8, seed=1) / 2,
    **{f"a{axis}": np.array([axis]) for axis in range(3)},
    "i0": np.int64(0),
    "i1": np.int64(1),
    "f0": np.float32(0),
    "f1": np.float32(1),
    "low": np.float32(-1e9),
    "undefined": np.float32(np.nan),
    "ninf": np.float32(-np.inf),
}
FRONT = """T = Shape<start=1>(ids) p = Slice(places, a0, T, a0) e = Gather(table, ids) x = Add(e, p)
    keys = Unsqueeze(mask, a1) seen = Cast<to=9>(keys) column = Unsqueeze(mask, a2) m = Cast<to=1>(column)
    plain = MatMul(x, w) q = Add(plain, p) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) """
SELECTED = "logits = Where(seen, s, low) weights = Softmax(logits) "
ATTENTION = {
    "selected": SELECTED,
    "added": "shown = Cast<to=1>(keys) not = Sub(f1, shown) bias = Mul(not, low) logits = Add(s, bias) "
    "weights = Softmax(logits) ",
    "guarded": "hidden = Not(seen) logits = Where(hidden, ninf, s) raw = Softmax(logits) bad = IsNaN(raw) "
    "weights = Where(bad, f0, raw) ",
    "without the flash kernel": "logits = Where(seen, s, low) raw = Softmax(logits) bad = IsNaN(raw) "
    "weights = Where(bad, undefined, raw) ",
    "causal": "n = Squeeze(T) steps = Range(i0, n, i1) rows = Unsqueeze(steps, a1) before = LessOrEqual(steps, rows) "
    "both = And(seen, before) logits = Where(both, s, low) weights = Softmax(logits) ",
}
LAYER = "mixed = MatMul(weights, x) h = MatMul(mixed, v) "
POOLING = {
    "sum": "kept = Mul(h, m) y = ReduceSum<keepdims=0>(kept, a1)",
    "first": "y = Gather<axis=1>(h, i0)",
    "largest": "c = Cast<to=9>(m) kept = Where(c, h, low) y = ReduceMax<keepdims=0>(kept, a1)",
}


def encoder(attention=SELECTED, pooling=POOLING["sum"], result="float[b,8] y"):
    nodes = FRONT + attention + LAYER + pooling
    used = set(nodes.replace("(", " ").replace(")", " ").replace(",", " ").split())
    constants = {name: value for name, value in CONSTANTS.items() if name in used}
    return proto(f"(int64[b,t] ids, int64[b,t] mask) => ({result}) {{ {nodes} }}", **constants)


def texts(*rows):
    mask = np.array([[int(token) for token in row] for row in rows])
    return {"ids": np.random.default_rng(len(rows)).integers(0, 30, mask.shape), "mask": mask}


SAMPLE = texts("11111111", "11100000", "11000000", "11110000")


def body_of(graph):
    def known():
        return analysed(from_proto(graph), dict.fromkeys(SHAPES, ("b", "t")), {"b": (1, 6), "t": (1, 16)})

    return find_body(known(), find_padding(known(), SAMPLE))


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(profiles, "can_check_profiles", lambda job: True)
    monkeypatch.setattr(dimensions, "_FLOPS_PER_LAUNCH", 1e3)
    monkeypatch.setattr(packed, "MOST_PROFILES", 3)


@pytest.mark.parametrize("pooling", POOLING)
@pytest.mark.parametrize("attention", ATTENTION)
def test_the_packed_graph_gives_the_original_results(attention, pooling):
    graph = encoder(ATTENTION[attention], POOLING[pooling])
    body = body_of(graph)
    assert sum(node.op == "MatMul" for node in body.nodes) == 4
    network, name = pack(body, 16)
    feed = texts("11111", "10100", "11000", "10000")
    slots = np.array([[48, 0, 1, 2, 3, 4, -1], [-1, 32, 33, 16, 17, 18, -1], [-1] * 7], np.int32)
    want = open_reference(from_proto(graph)).run(feed)["y"]
    np.testing.assert_allclose(open_reference(network).run(feed | {name: slots})["y"], want, rtol=1e-4, atol=1e-4)


def test_nothing_is_packed_if_a_result_can_depend_on_the_padding_or_on_other_rows():
    assert body_of(encoder(pooling="y = Identity(h)", result="float[b,t,8] y")) is None
    assert body_of(encoder(pooling="y = ReduceSum<keepdims=0>(h, a1)")) is None
    assert body_of(encoder(pooling="f = Gather<axis=1>(h, i0) y = CumSum(f, i0)")) is None


def test_attention_that_hides_keys_in_another_way_is_not_packed():
    assert body_of(encoder("shown = Cast<to=1>(keys) weights = Mul(s, shown) ")) is None


@pytest.mark.parametrize("attention", ["selected", "guarded"])
def test_every_kind_of_mask_gets_the_original_results(attention, as_if_large, tmp_path):
    graph = encoder(ATTENTION[attention], POOLING["first"])
    fast, original = onnxtrt.convert(graph, SAMPLE, shapes=SHAPES), open_reference(from_proto(graph))
    assert fast.report.profiles[0].packed and len(fast.report.segments) == 1
    fast.save(tmp_path / "packed.onnxtrt")
    for model in (fast, onnxtrt.load(tmp_path / "packed.onnxtrt")):
        for feed in (
            texts("11"),
            texts("1111111", "1010000", "1100000", "1000000", "1111000"),
            texts("00111", "11000", "01000"),
            texts("00000", "11000"),
            texts(*["1" * 16] * 6),
        ):
            got = model(**{name: torch.from_numpy(array) for name, array in feed.items()})["y"]
            np.testing.assert_allclose(got, original.run(feed)["y"], atol=0.05)
        model.save(tmp_path / "bare.engine")
        part = model._runners[0].part
        assert (tmp_path / "bare.engine").read_bytes() == part.bare_plan.data
        assert set(part.bare_plan.types) == {"ids", "mask", "y"}


def test_a_packed_model_from_the_cache_still_has_its_bare_plan(as_if_large, monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXTRT_CACHE", str(tmp_path))
    first, second = (onnxtrt.convert(encoder(), SAMPLE, shapes=SHAPES) for _ in range(2))
    assert (first.report.environment["builds"], second.report.environment["builds"]) == ("2", "0")
    assert second._runners[0].part.bare_plan.data == first._runners[0].part.bare_plan.data


def test_a_sample_without_padding_is_padded_but_not_packed(as_if_large):
    (info,) = onnxtrt.convert(encoder(), texts("1111", "1111"), shapes=SHAPES).report.profiles
    assert len(info.padded) == 2 and not info.packed


@given(st.lists(st.integers(1, 12), min_size=1, max_size=20))
def test_texts_neither_overlap_nor_cross_the_end_of_a_row(lengths):
    starts, rows = best_fit(lengths, 12)
    slots = [start + offset for start, length in zip(starts, lengths, strict=True) for offset in range(length)]
    assert len(set(slots)) == sum(lengths) and max(slots) < 12 * rows <= 2 * sum(lengths) + 12
    assert all(start % 12 + length <= 12 for start, length in zip(starts, lengths, strict=True))


class Pooled(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        weights = mask[..., None].float()
        return (self.model(input_ids=ids, attention_mask=mask)[0] * weights).sum(1) / weights.sum(1)


def test_bert_in_half_precision_is_packed_without_a_condition_on_its_mask(as_if_large):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 30}
    model = Pooled(hf.BertModel(hf.BertConfig(**sizes, num_hidden_layers=1, initializer_range=0.2))).eval()
    sample, other = (tuple(map(torch.from_numpy, feed.values())) for feed in (SAMPLE, texts("01101", "11000", "10000")))
    fast = onnxtrt.convert(model, sample, shapes=SHAPES, precision="fp16")
    has_workaround = any(entry.name == "avoid_flash_kernel" for entry in fast.report.rewrites)  # which needs one
    assert fast.report.profiles[0].packed and (has_workaround or not fast._runners[0].part.padding.first)
    torch.testing.assert_close(fast(*other), model(*other), atol=0.03, rtol=0)
