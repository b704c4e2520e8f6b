"""Classic TensorRT cannot be installed everywhere, so these test which nodes it would be given."""

import numpy as np
import pytest

import onnxtrt
from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.partition import never_for_tensorrt
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.tensorrt_api import CLASSIC, RTX
from tests.graphs import from_proto, normal, proto
from tests.partition.test_partitioning import assert_right

WITH_THRESHOLD = "NonMaxSuppression(boxes, s, most, overlap, least)"
WITHOUT = "NonMaxSuppression(boxes, s, most, overlap)"
BRANCH = f"g () => (int64[k,3] z) {{ z = {WITHOUT} }}"


def model(node, declared):
    text = f"""(float[1,n,4] boxes, float[1,c,n] scores) => (int64[k,3] y) <float[{declared}] s>
        {{ s = Neg(scores)  [nms] y = {node} }}"""
    return proto(text, most=np.int64([9]), overlap=np.float32([0.5]), least=np.float32([0.1]), yes=True)


@pytest.mark.parametrize(
    ("node", "declared", "classes", "boxes", "words"),
    [
        (WITH_THRESHOLD, "1,c,n", 1, 5000, None),
        (WITH_THRESHOLD, "1,1,40", 1, 40, None),
        (WITH_THRESHOLD, "1,c,n", 1, 5001, "best 5,000"),
        (WITH_THRESHOLD, "1,1,found", 1, 40, "best 5,000"),
        (WITH_THRESHOLD, "1,c,n", 2, 40, "several classes"),
        (WITHOUT, "1,c,n", 1, 40, "missing score threshold"),
        (f"If<then_branch = {BRANCH}, else_branch = {BRANCH}>(yes)", "1,c,n", 1, 40, "missing score threshold"),
    ],
)
def test_classic_tensorrt_gets_only_the_forms_that_mean_the_same(node, declared, classes, boxes, words):
    specs = (
        TensorSpec("boxes", "float32", (1, 1, 4), (1, 8, 4), (1, boxes, 4), (None, "n", None)),
        TensorSpec("scores", "float32", (1, 1, 1), (1, 1, 8), (1, classes, boxes), (None, "c", "n")),
    )
    tensor_info = TensorInfo(from_proto(model(node, declared)), Signature(specs), [], {})
    barred = never_for_tensorrt(tensor_info, {}, False, CLASSIC)
    assert words in barred["nms"] if words else not barred
    assert not never_for_tensorrt(tensor_info, {}, False, RTX)


def test_a_node_that_is_kept_out_keeps_the_boxes_with_negative_scores(monkeypatch):
    monkeypatch.setattr("onnxtrt.partition.has_own_kind_of_nms", lambda flavour: True)
    graph, feed = model(WITHOUT, "1,c,n"), {"boxes": normal(1, 8, 4), "scores": -np.abs(normal(1, 1, 8))}
    converted = onnxtrt.convert(graph, feed)
    assert "missing score threshold" in str(converted.report)
    assert_right(converted, graph, feed | {"scores": -feed["scores"]})
