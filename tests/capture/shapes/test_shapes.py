import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onnxtrt import ConversionError, InputError
from onnxtrt.capture import capture
from onnxtrt.capture.eager.sandbox import Sandbox
from tests.capture.support import Converted, check, module

ROWS = ((1, 4), (3, 4), (8, 4))


def rows(*counts):
    return [torch.randn(count, 4) for count in counts]


def test_a_sample_of_batch_one_serves_every_batch():
    model = module(lambda self, x: self.attend(*[x[:, None]] * 3)[0], attend=nn.MultiheadAttention(4, 2))
    converted = check(model, *rows(1, 2, 8), shapes={"x": ROWS})
    assert converted.host is None
    assert {len(trial.feed["x"]) for trial in converted.captured.trials} >= {1, 3, 8}


def test_dimensions_that_must_be_equal_are_inferred_and_others_are_not():
    model = module(lambda self, a, b, c: torch.cat([a + b, c]))
    converted = check(model, tuple(rows(1, 1, 1)), tuple(rows(5, 5, 2)), shapes=dict.fromkeys("abc", ROWS))
    with pytest.raises(InputError, match=r"b.shape\[0\] is 3, but it must equal a.shape\[0\]"):
        converted(*rows(2, 3, 2))


def test_a_model_that_only_broadcasts_is_traced_at_the_sample():
    model = module(lambda self, a, b: a + b)
    found = check(model, tuple(rows(5, 1)), tuple(rows(2, 1)), shapes={"a": ROWS, "b": ROWS}).captured
    assert found.signature.inputs[0].allowed() == "[1..8, 4]"


def test_what_the_model_needs_of_a_size_is_checked_in_each_call():
    model = module(lambda self, x: x.reshape(x.shape[0] // 4, 16))
    converted = check(model, *rows(8, 4, 20), shapes={"x": ((2, 4), (9, 4), (22, 4))})
    spec = converted.captured.signature.inputs[0]
    assert (spec.low[0], spec.opt[0], spec.high[0]) == (4, 8, 20)
    with pytest.raises(InputError, match=r"to be a multiple of 4, but x.shape\[0\] is 6.* 4 and 8"):
        converted(*rows(6))


def test_a_condition_does_not_mention_a_size_that_cancels_out():
    model = module(lambda self, x: x.reshape(x.shape[0], x.shape[1] // 4, 4))
    found = check(model, torch.randn(2, 8), shapes={"x": ((1, 5), (2, 8), (3, 19))}).captured
    assert found.signature.inputs[0].allowed() == "[1..3, 8..16]"


def test_an_assertion_of_the_model_narrows_the_range():
    def forward(self, x):
        assert x.shape[0] <= 5
        return x + 1

    found = check(module(forward), *rows(3, 5), shapes={"x": ROWS}).captured
    assert found.signature.inputs[0].high == (5, 4)
    assert "x.shape[0] is at most 5" in found.notes[0]


def test_a_size_that_follows_from_another_is_a_condition():
    model = module(lambda self, a, b: torch.cat([a, a]) + b)
    converted = check(model, tuple(rows(3, 6)), tuple(rows(1, 2)), shapes={"a": ROWS, "b": ((2, 4), (6, 4), (16, 4))})
    with pytest.raises(InputError, match="the model needs"):
        converted(*rows(3, 5))


def test_a_range_extends_to_the_axes_that_must_equal_it_and_to_no_others():
    model = module(lambda self, a, b, c, d: (a + b + c.T) @ d)
    calls = [(*rows(n, n), torch.randn(4, n), *rows(4)) for n in (4, 1, 7)]
    found = check(model, *calls, shapes={"a": ROWS}).captured
    assert [spec.allowed() for spec in found.signature.inputs] == ["[1..8, 4]", "[1..8, 4]", "[4, 1..8]", "[4, 4]"]


def test_two_ranges_extend_from_a_sample_whose_sizes_are_equal():
    calls = [(torch.randn(shape), torch.randn(shape)) for shape in ((3, 3), (2, 9), (4, 1))]
    check(module(lambda self, a, b: a * b), *calls, shapes={"a": ((1, 1), (2, 5), (4, 9))})


def writes_a_column(self, x):
    y = x.new_zeros(x.shape[0], 4)
    y[:, 1] = x[:, 0]
    return y + x


@pytest.mark.parametrize(("low", "size", "high"), [(1, 2, 2), (1, 1, 2), (0, 2, 2), (0, 1, 1), (0, 0, 3)])
def test_a_narrow_range_bakes_no_size_in(low, size, high):
    shapes = {"x": ((low, 4), (high, 4), (high, 4))}
    graph = check(module(writes_a_column), *rows(size, low, high), shapes=shapes).captured.program.graph
    assert isinstance(graph.output_node().args[0][0].meta["val"].shape[0], torch.SymInt)


def test_token_ids_and_their_mask_are_taken_to_have_one_length():
    def forward(self, ids, mask):
        if mask.shape[1] < ids.shape[1]:
            mask = F.pad(mask, (0, ids.shape[1] - mask.shape[1]))
        return ids.sum() + mask.float().mean()

    sample = torch.randint(9, (3, 4)), torch.ones(3, 4, dtype=torch.long)
    found = check(module(forward), sample, shapes=dict.fromkeys(["ids", "mask"], ((3, 1), (3, 4), (3, 9)))).captured
    assert found.signature.inputs[0].symbols == found.signature.inputs[1].symbols


def test_a_mask_that_is_only_indexed_has_the_rows_of_the_ids():
    model = module(lambda self, ids, mask: ids * mask[torch.arange(ids.shape[0])])
    sample = torch.randint(9, (3, 4)), torch.ones(3, 4, dtype=torch.long)
    ids, mask = check(model, sample, shapes={"ids": ROWS, "mask": ROWS}).captured.signature.inputs
    assert ids.symbols == mask.symbols


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x[0] if x.shape[0] == 1 else x,
        lambda self, x: x[:2] if x.shape[0] == 7 else x,
        lambda self, x: x.squeeze(),
        lambda self, x: x.squeeze(0).softmax(0).reshape(-1, 4),
        lambda self, x: sum(row for row in x),
        lambda self, x: x + torch.tensor(range(x.shape[0]))[:, None],
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_a_branch_on_a_size_that_one_graph_cannot_hold_is_never_baked_in(forward, count):
    with pytest.raises(ConversionError, match=r"dynamic size.*test_shapes\.py:\d+.*Narrow `shapes`"):
        Converted(module(forward), *rows(count), shapes={"x": ROWS})


def test_a_branch_on_two_sizes_in_wide_ranges_is_found():
    model = module(lambda self, x: x * 2 if x.shape[0] * x.shape[1] > 150_000 else x)
    assert (
        check(model, torch.randn(8, 8), torch.randn(399, 390), shapes={"x": ((1, 1), (8, 8), (400, 400))}).host is None
    )


def test_a_branch_outside_the_range_or_without_effect_is_one_graph():
    def forward(self, x):
        is_causal = x.shape[0] > 1 and self.causal
        return x.tril() if is_causal or x.shape[0] > 100 else x + 1

    assert check(module(forward, causal=False), *rows(3, 1, 8), shapes={"x": ROWS}).host is None


def test_int_float_and_len_of_a_size_stay_dynamic():
    def forward(self, x):
        assert isinstance(3, int) and not isinstance(x, float)
        return x.view(len(x), 2, 2)[: int(x.shape[0] * 0.5) + 1] / float(x.shape[0]) / math.sqrt(x.shape[0])

    assert check(module(forward), *rows(4, 2, 7), shapes={"x": ((2, 4), (3, 4), (8, 4))}).host is None
    assert not {"int", "float", "len"} & globals().keys() and math.__class__.__name__ == "module"


def test_a_squeeze_whose_choice_does_not_show_is_one_graph():
    model = module(lambda self, x: x[:, None].squeeze().tanh().reshape(-1, 2))
    assert check(model, *rows(3, 1), shapes={"x": ROWS}).host is None


def test_a_result_whose_rank_depends_on_the_data_is_refused():
    model = module(lambda self, x: x.nonzero().squeeze())
    with pytest.raises(ConversionError, match="number of dimensions"):
        Converted(model, torch.tensor([1, 0, 1]), inputs=[torch.tensor([0, 1, 0])])


def test_a_length_may_come_from_a_tensors_values():
    model = module(lambda self, n: torch.arange(int(n.max())) < n[:, None])
    assert check(model, torch.tensor([2, 3]), torch.tensor([6, 1])).host is None


def test_sizes_that_an_operator_treats_specially_are_not_branches():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.MaxPool2d(2, ceil_mode=True), nn.Upsample(scale_factor=2)).eval()
    images = [torch.randn(shape) for shape in ((1, 2, 16, 16), (3, 2, 3, 9), (1, 2, 4, 4))]
    assert check(model, *images, shapes={"input": ((1, 2, 3, 3), (1, 2, 16, 16), (4, 2, 300, 300))}).host is None


def test_a_sample_whose_features_shrink_to_one_cell_serves_larger_sizes():
    def forward(self, x):
        y = self.conv(x)
        n, c, h, w = y.shape
        return y.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)

    model = module(forward, conv=nn.Conv2d(1, 4, 4, 4))
    images = torch.randn(1, 1, 4, 4), torch.randn(2, 1, 9, 16)
    assert check(model, *images, shapes={"x": ((1, 1, 4, 4), (1, 1, 4, 4), (2, 1, 16, 16))}).host is None


def test_more_inputs_become_trials_and_must_be_in_range():
    model = nn.Linear(4, 2).eval()
    trials = Converted(model, *rows(3), shapes={"input": ROWS}, inputs=rows(5)).captured.trials
    given = {trial.label: len(trial.feed["input"]) for trial in trials if trial.given}
    assert given == {"sample": 3, "inputs[0]": 5}
    with pytest.raises(InputError, match=r"inputs\[1\]: 'input' has shape \[9, 4\]"):
        Converted(model, *rows(3), shapes={"input": ROWS}, inputs=rows(5, 9))


def numpy_grid(self, x):
    across, down = np.meshgrid(np.arange(x.shape[1]), np.arange(x.shape[0], dtype=np.float32))
    return x + torch.tensor(across * np.array([0.5])).float() + torch.from_numpy(down)


@pytest.mark.parametrize(
    "forward",
    [
        numpy_grid,
        lambda self, x: x + torch.from_numpy(np.ones(x.shape)),
        lambda self, x: x + torch.from_numpy(np.indices((int(x.shape[0]), 4)).astype(np.float32)),
        lambda self, x: x[: int(np.ceil(x.shape[0] / 2))] / np.sqrt(x.shape[0]) / np.prod(x.shape),
    ],
)
def test_sizes_that_go_through_numpy_stay_dynamic(forward):
    assert check(module(forward), *rows(3, 2, 8), shapes={"x": ((2, 4), (3, 4), (8, 4))}).host is None
    assert np.__class__.__name__ == torch.__class__.__name__ == "module"


@functools.cache
def ramp(count):
    return torch.arange(count)[:, None]


def caches_by_size(self, x):
    if x.shape not in self.ramps:
        self.ramps[x.shape] = torch.arange(x.shape[0])[:, None]
    return x + self.ramps[x.shape]


@pytest.mark.parametrize("forward", [caches_by_size, lambda self, x: x + ramp(x.shape[0])])
def test_a_table_that_is_cached_by_size_is_computed_in_the_graph(forward):
    assert check(module(forward, ramps={}), *rows(3, 1, 8, 3), shapes={"x": ROWS}).host is None


def test_looking_a_size_up_in_a_filled_dict_is_a_branch():
    model = module(lambda self, x: x * self.gains.get(x.shape[0], 1), gains={6: 2})
    with pytest.raises(ConversionError, match="dynamic size"):
        Converted(model, *rows(3), shapes={"x": ROWS})


def test_sizes_that_differ_only_by_broadcasting_are_made_equal():
    model = module(lambda self, x, i: x.new_zeros(5, 4).scatter_add(0, i[:, None].expand_as(x), x))
    calls = [(x, torch.randint(5, (len(x),))) for x in rows(3, 1, 8)]
    assert check(model, *calls, shapes={"x": ROWS, "i": ((1,), (3,), (8,))}).host is None


def test_the_model_runs_no_more_often_for_more_cached_tensors(monkeypatch):
    calls, run = [], Sandbox.run
    monkeypatch.setattr(Sandbox, "run", lambda *args: calls.append(1) or run(*args))

    def runs(count):
        model = module(lambda self, x, *past: [torch.cat([item, x], 1) for item in past])
        sample = tuple(torch.randn(2, 3, 4) for _ in range(count + 1))
        names = capture(model, sample).graphs[0].input_names
        calls.clear()
        found = capture(model, sample, shapes=dict.fromkeys(names, ((1, 1, 4), (2, 3, 4), (4, 8, 4)))).graphs[0]
        assert len({spec.symbols[0] for spec in found.signature.inputs}) == 1
        return len(calls)

    assert runs(12) == runs(3)
