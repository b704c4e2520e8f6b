"""Detectors through the whole pipeline."""

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn

import onnxtrt
from onnxtrt.core.counts import INCOMPLETE
from onnxtrt.reference import open_reference
from tests.detections import chain, scene
from tests.graphs import from_proto, proto

pytestmark = pytest.mark.filterwarnings("ignore:.*there is no GPU")


def suppression(boxes, images=1, tail="y = Identity(picks)", output="int64[k,3] y"):
    text = f"""(float[{images},{boxes},4] boxes, float[{images},1,{boxes}] scores) => ({output})
        {{ picks = NonMaxSuppression(boxes, scores, most, overlap) {tail} }}"""
    return proto(text, most=np.int64([500]), overlap=np.float32([0.3]))


def backends(fast):
    return [segment.backend for segment in fast.report.segments]


def assert_same(fast, model, feed):
    np.testing.assert_array_equal(fast(**feed)["y"], open_reference(from_proto(model)).run(feed)["y"], strict=True)


def test_a_call_that_the_engine_cannot_finish_is_computed_by_the_original_even_after_saving(tmp_path):
    model = suppression(80)
    fast = onnxtrt.convert(model, scene(boxes=80), fallback=False)
    assert [output.name for output in fast.report.outputs] == ["y", "y.shape", INCOMPLETE]
    fast.save(tmp_path / "m.engine")
    fast.save(tmp_path / "m.onnxtrt")
    for each in (fast, onnxtrt.load(tmp_path / "m.onnxtrt")):
        assert list(each(**scene(boxes=80))) == ["y"]
        assert_same(each, model, scene(boxes=80, seed=1))
        with pytest.warns(RuntimeWarning, match="computed by the original graph"):
            assert_same(each, model, chain(80, 80))


def test_the_saved_graph_shows_an_incomplete_call(tmp_path):
    onnxtrt.convert(suppression(80), scene(boxes=80)).save(tmp_path / "m.onnx")
    saved = open_reference(from_proto(onnx.load(tmp_path / "m.onnx")))
    assert saved.run(chain(80, 80))[INCOMPLETE].tolist() == [1]
    results = saved.run(chain(4, 80))
    assert (results[INCOMPLETE].tolist(), results["y.shape"].tolist()) == ([0], [78, 3])
    assert not results["y"][78:].any()


@pytest.mark.filterwarnings("error:.*original graph")
def test_a_long_chain_among_the_inputs_gets_more_rounds():
    model = suppression(80)
    fast = onnxtrt.convert(model, scene(boxes=80), inputs=[chain(80, 80)], fallback=False)
    assert_same(fast, model, chain(70, 80))


def test_images_and_boxes_may_vary_in_number():
    model = suppression("n", images="b")
    shapes = {"boxes": ((1, 1, 4), (2, 9, 4), (3, 30, 4)), "scores": ((1, 1, 1), (2, 1, 9), (3, 1, 30))}
    fast = onnxtrt.convert(model, scene(2, 1, 9), shapes=shapes, fallback=False)
    for images, boxes in [(1, 1), (3, 30), (2, 17)]:
        feed = scene(images, 1, boxes)
        assert_same(fast, model, feed | {"scores": feed["scores"] - 0.5})


def test_an_operator_without_a_rule_leaves_the_suppression_outside_and_is_named():
    model = suppression(12, tail="real = Cast<to=1>(picks) [mean] y = ReduceMean(real)", output="float[1,1] y")
    fast = onnxtrt.convert(model, scene(boxes=12))
    assert backends(fast) != ["tensorrt"] and any("ReduceMean 'mean'" in note for note in fast.report.notes)


class Detector(nn.Module):
    """Boxes of 3 classes on a grid, moved far apart by class as detectors do."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 7, 1))
        for layer in self.body[::2]:
            nn.init.kaiming_normal_(layer.weight)
        self.register_buffer("grid", torch.cartesian_prod(torch.arange(20.0), torch.arange(20.0)) * 16)

    def forward(self, x):
        p = self.body(x)[0].flatten(1).T.sigmoid()
        boxes = torch.cat([self.grid - 60 * p[:, :2], self.grid + 60 * p[:, 2:4]], 1)
        scores, labels = p[:, 4:].max(1)
        rows = torch.cat([boxes, scores[:, None], labels[:, None].float()], 1)[scores > 0.5]
        return rows[torchvision.ops.nms(rows[:, :4] + 7680 * rows[:, 5:], rows[:, 4], 0.4)[:100]]


def test_a_detector_is_one_engine_in_fp16_with_its_overlaps_in_fp32():
    torch.manual_seed(0)
    model, x = Detector().eval(), torch.randn(1, 3, 20, 20)
    fast = onnxtrt.convert(model, x, precision="fp16", fallback=False)
    assert fast.report.precision[0].matrix_share > 0.9
    with torch.no_grad():
        got, want = fast(x), model(x)
    assert (torch.cdist(want, got, p=float("inf")).min(1).values < 0.5).float().mean() > 0.95


def test_scores_that_differ_little_keep_their_order_in_fp16():
    text = """(float[1,12,4] boxes, float[1,1,12] x) => (int64[k,3] y)
        { logits = MatMul(x, w)  scores = Sigmoid(logits)  y = NonMaxSuppression(boxes, scores, most, overlap) }"""
    model = proto(text, w=np.eye(12, dtype=np.float32) / 1024, most=np.int64([12]), overlap=np.float32([0.9]))
    feed = {"boxes": scene(boxes=12)["boxes"], "x": np.linspace(0.5, 1, 12, dtype=np.float32)[None, None]}
    fast = onnxtrt.convert(model, feed, precision="fp16")
    assert any(node.op == "Sigmoid" and "rank boxes" in node.reason for node in fast.report.precision[0].kept)
    assert_same(fast, model, feed)


def efficient_nms(boxes, classes, opset=17, own_boxes=False, **settings):
    settings = {"max_output_boxes": 6, "score_threshold": 0.5, "iou_threshold": 0.25} | settings
    model = proto(
        f"""(float[b,{boxes},{f"{classes}," * own_boxes}4] boxes, float[b,{boxes},{classes}] scores)
        => (int32[b,1] count, float[b,6,4] found, float[b,6] best, int32[b,6] labels) {{
            count, found, best, labels = trt.EfficientNMS_TRT(boxes, scores) }}""",
        opset,
    )
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in settings.items())
    return model


def greedy(boxes, scores, background_class=-1, class_agnostic=0, box_coding=0, score_activation=0):
    """One image, as the plugin's documentation describes it."""
    boxes = torch.from_numpy(boxes).reshape(len(scores), -1, 4).expand(-1, scores.shape[1], -1)
    boxes = torchvision.ops.box_convert(boxes, "cxcywh", "xyxy") if box_coding else boxes
    scores = 1 / (1 + np.exp(-scores)) if score_activation else scores
    kept = []
    for anchor, label in sorted(np.ndindex(scores.shape), key=lambda at: -scores[at]):
        box = boxes[anchor, label]
        rivals = (other for other, _, kind in kept if class_agnostic or kind == label)
        is_free = all(torchvision.ops.box_iou(box[None], other[None]) < 0.25 for other in rivals)
        if scores[anchor, label] >= 0.5 and label != background_class and is_free:
            kept.append((box, scores[anchor, label], label))
    return kept[:6]


@pytest.mark.parametrize(
    ("opset", "own_boxes", "settings"),
    [
        (11, False, {}),
        (13, True, {"background_class": 0}),
        (20, False, {"class_agnostic": 1, "box_coding": 1, "score_activation": 1}),
    ],
)
def test_efficient_nms_needs_no_plugin(opset, own_boxes, settings):
    def call(images, seed, shift=0):
        boxes = scene(images, 1, 10 * (3 if own_boxes else 1), seed)["boxes"]
        scores = np.random.default_rng(seed).random((images, 10, 3), np.float32) - shift
        return {"boxes": boxes.reshape(images, 10, 3, 4) if own_boxes else boxes, "scores": scores}

    shapes = {name: [(n, *x.shape[1:]) for n in (1, 2, 3)] for name, x in call(2, 0).items()}
    model = efficient_nms(10, 3, opset, own_boxes, **settings)
    fast = onnxtrt.convert(model, call(2, 0), shapes=shapes, fallback=False)
    for feed in (call(3, 1), call(1, 2), call(3, 3, 0.4), call(2, 4, 2)):
        got = fast(**feed)
        for image in range(len(feed["boxes"])):
            kept = greedy(feed["boxes"][image], feed["scores"][image], **settings)
            assert got["count"][image] == len(kept)
            rows = np.c_[got["found"][image], got["best"][image], got["labels"][image]]
            want = [[*box, score, label] for box, score, label in kept] + [[0] * 6] * (6 - len(kept))
            np.testing.assert_allclose(rows, want, atol=1e-5)
