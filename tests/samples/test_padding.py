import numpy as np
import pytest
import torch

from onnxtrt import samples
from onnxtrt.capture import capture
from onnxtrt.onnx_source import open_onnx
from tests.capture.support import module
from tests.graphs import integers, normal, proto

RIGHT = np.arange(6) < np.array([[6], [4], [2]])
CAUSAL = np.tri(6, dtype=bool)
KINDS = [(1, 0, "int64"), (1, 0, "f"), (True, False, "?"), (False, True, "?"), (0, -np.inf, "f"), (0, -1e4, "f")]


def visible(pattern, shown, hidden, dtype, name="x"):
    (variation,) = samples.paddings({name: np.where(pattern, shown, hidden).astype(dtype)})
    masks = [feed[name] for feed in variation.feeds]
    assert all(mask.dtype == dtype and np.isin(mask, [shown, hidden]).all() for mask in masks)
    return [mask == shown for mask in masks]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pattern", [RIGHT, RIGHT[:, ::-1], RIGHT[:, None, None]])
def test_a_padded_batch_is_tried_with_left_padding_and_an_empty_row(pattern, kind):
    empty, padded = (mask.reshape(3, 6) for mask in visible(pattern, *kind))
    assert not padded[:, 0].any() and padded[:, -1].all() and (padded[:, :-1] <= padded[:, 1:]).all()
    assert empty.any(1).tolist() == [True, True, False]


@pytest.mark.parametrize("kind", KINDS[2:])
def test_a_causal_mask_gets_rows_that_see_nothing(kind):
    for mask in visible(CAUSAL, *kind):
        assert not mask[0].any() and mask[3].any() and (mask <= CAUSAL).all()


@pytest.mark.parametrize("kind", [KINDS[0], *KINDS[2:4]])
def test_the_only_row_of_a_mask_that_hides_nothing_is_padded_but_not_emptied(kind):
    (mask,) = visible(np.ones((1, 6), bool), *kind)
    assert not mask[0, 0] and mask[0, -1]


def test_other_inputs_bring_no_such_trial():
    feed = {
        "x": normal(3, 6),
        "ids": integers(0, 9, 3, 6),
        "kinds": np.zeros((3, 6), int),
        "ones": np.ones((3, 6), "f"),
    }
    assert not samples.paddings(feed | {"bits": integers(0, 2, 3, 9), "flags": RIGHT[1]})


def test_an_onnx_file_gets_the_trial():
    model = proto("(float[3,6] x, bool[3,6] m) => (y) { zero = Sub(x, x)  y = Where(m, x, zero) }")
    part = open_onnx(model, (normal(3, 6), RIGHT))
    assert part.trials[-1].label == "left padding with an empty row" and not part.notes


def test_a_model_that_divides_by_the_length_keeps_left_padding_and_says_so():
    mean = module(lambda self, x, mask: (x * mask).sum(1) / mask.sum(1))
    (graph,) = capture(mean, (torch.from_numpy(normal(3, 6)), torch.from_numpy(RIGHT))).graphs
    assert graph.trials[-1].label == "left padding" and np.isfinite(graph.trials[-1].expected["output"]).all()
    (note,) = graph.notes
    assert note.startswith("Not checked on the left padding with an empty row: the model gives NaN")
