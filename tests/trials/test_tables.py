import numpy as np
import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.onnx_source import open_onnx
from tests.capture.support import module
from tests.graphs import integers, normal, proto

LARGEST = 123
TABLE = normal(1000, 4) * np.where(np.arange(1000) == LARGEST, 300, 1).astype("f")[:, None]


def added(nodes, sample, **constants):
    """The ids of the trials that come after the sample and the second input."""
    model = proto(f"({sample.dtype}{list(sample.shape)} ids) => (y) {{ {nodes} }}", table=TABLE, **constants)
    part = open_onnx(model, sample)
    assert not part.notes
    return [trial.feed["ids"] for trial in part.trials[2:]]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(table, ids)",
        "flat = Flatten<axis=0>(ids)  at = Cast<to=7>(flat)  y = Gather(table, at)",
        "turned = Transpose(table)  y = Gather<axis=1>(turned, ids)",
        "padding = Less(ids, zero)  at = Where(padding, zero, ids)  y = Gather(table, at)",
    ],
)
def test_one_trial_spreads_the_ids_over_the_table(nodes):
    (ids,) = added(nodes, integers(500, 520, 4, 16, dtype=np.int32), zero=np.int32(0))
    assert {0, LARGEST, 999} <= set(ids.flat)
    assert set(ids.ravel() // 200) == set(range(5))


def test_a_single_id_takes_a_trial_for_each_row_that_matters():
    assert sorted(ids.item() for ids in added("y = Gather(table, ids)", np.array([500]))) == [0, LARGEST, 999]


def test_each_column_keeps_to_its_own_table_and_offset():
    nodes = """a = Gather<axis=1>(ids, zero)  b = Gather<axis=1>(ids, one)  shifted = Add(b, offset)
        p = Gather(small, a)  q = Gather(table, shifted)  y = Add(p, q)"""
    numbers = {"zero": np.int64(0), "one": np.int64(1), "offset": np.int64(100)}
    (ids,) = added(nodes, integers(2, 5, 8, 3), small=normal(10, 4), **numbers)
    assert ids[:, 0].max() == 9 and {LARGEST - 100, 899} <= set(ids[:, 1]) and ids.min() == 0
    np.testing.assert_array_equal(ids[:, 2], integers(2, 5, 8, 3)[:, 2])


def test_nothing_is_added_if_the_sample_has_those_rows_or_there_is_no_table():
    assert not added("y = Gather(table, ids)", np.array([0, 999, LARGEST, 7]))
    assert not added("y = Gather(ids, one)", np.array([3, 9]), one=[1])


@pytest.mark.filterwarnings("ignore:onnxtrt. there is no GPU")
def test_fp16_is_chosen_with_the_largest_row_in_view():
    def forward(self, ids):
        rows = self.embed(ids)
        return nn.functional.layer_norm(self.out(rows * rows.abs() * 30), (4,))

    torch.manual_seed(0)
    model = module(forward, embed=nn.Embedding.from_pretrained(torch.from_numpy(TABLE)), out=nn.Linear(4, 4))
    fast = onnxtrt.convert(model, torch.arange(500, 508), precision="fp16")
    assert "ids across the table" in fast.report.stages[0].trials
    assert any("its values reach" in node.reason for node in fast.report.precision[0].kept)
    ids = torch.arange(8) + LARGEST
    torch.testing.assert_close(fast(ids), model(ids), rtol=0, atol=3e-2)
