"""What may and what may not pass for the same detections in fp16."""

import numpy as np
import pytest

from onnxtrt.onnx_source import open_onnx
from onnxtrt.reference import open_reference
from onnxtrt.validate import Validator
from tests.graphs import normal, proto

TEXT = """(float[200,8] x) => (float[k,6] y) {
    raw = MatMul(x, w)  p = Sigmoid(raw)  reach = Slice(p, at0, at4, at1)  kinds = Slice(p, at4, at7, at1)
    sides = Mul(reach, signs)  boxes = Add(grid, sides)
    score = ReduceMax(kinds, at1)  kind = ArgMax<axis=1>(kinds)  label = Cast<to=1>(kind)
    numbered = Mul(label, twenty)  offset = Mul(label, far)  apart = Add(boxes, offset)
    all = Concat<axis=1>(boxes, score, numbered)  b = Unsqueeze(apart, at0)  s = Reshape(score, one_class)
    picks = NonMaxSuppression(b, s, most, overlap, least)  keep = Gather<axis=1>(picks, two)  y = Gather(all, keep) }"""


@pytest.fixture(scope="module")
def check():
    cells = np.stack(np.divmod(np.arange(200), 20), 1) * 30
    model = proto(
        TEXT,
        **{f"at{n}": np.int64([n]) for n in (0, 1, 4, 7)},
        w=normal(8, 7) / 3,
        grid=np.tile(cells, 2).astype(np.float32),
        signs=np.float32([-80, -80, 80, 80]),
        twenty=np.float32(20),
        far=np.float32(4096),
        one_class=np.int64([1, 1, -1]),
        most=np.int64([100]),
        overlap=np.float32([0.4]),
        least=np.float32([0.6]),
        two=np.int64(2),
    )
    part = open_onnx(model, {"x": normal(200, 8)})
    validator, reference = Validator(part), open_reference(part.network)

    def passes(change):
        def candidate(feed):
            noise = 1 + 2.0**-11 * normal(200, 8, seed=1)
            return {"y": change(reference.run({"x": feed["x"] * noise})["y"].copy())}

        return validator.check("engine", candidate, "test", precision="fp16")

    return passes


def test_detections_may_change_places_at_near_ties(check):
    stage = check(lambda rows: rows)
    assert stage.passed and stage.outputs[0].excused


def with_change(rows, place, amount):
    rows[place] += amount
    return rows


FAULTS = {
    "the next class": lambda rows: with_change(rows, (5, 5), 1),
    "a moved box": lambda rows: with_change(rows, (5, slice(4)), 45),
    "the best one lost": lambda rows: rows[1:],
    "one twice": lambda rows: np.insert(rows, 3, rows[3], 0),
    "the worst first": lambda rows: np.roll(rows, 1, 0),
    "the last fifth lost": lambda rows: rows[: len(rows) * 4 // 5],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_no_near_tie_explains_fails(check, fault):
    assert not check(FAULTS[fault]).passed
