import collections
import types

import pytest
import torch
from torch import nn

from onnxtrt import ConversionError
from tests.capture.support import Converted, check, module

ANY_SIZE = {"x": ((1, 2), (3, 2), (6, 2))}


def calls(count=4):
    return [torch.randn(3, 2) for _ in range(count)]


def carried(converted):
    assert converted.host is None
    return [item.input for item in converted.captured.state]


def test_a_buffer_that_is_written_in_place_is_state():
    model = module(lambda self, x: x - self.mean.mul_(0.9).add_(0.1 * x.mean(0)))
    model.register_buffer("mean", torch.ones(2))
    assert carried(check(model, *calls(2), torch.randn(5, 2), shapes=ANY_SIZE)) == ["state.mean"]


def test_state_is_found_inside_tuples_queues_and_objects():
    def forward(self, x):
        self.pair = self.cell(x, self.pair)
        self.recent.append(x)
        self.box.total = self.box.total + x
        return self.pair[0] + self.recent[0] + self.box.total

    model = module(
        forward,
        cell=nn.LSTMCell(2, 2),
        pair=tuple(calls(2)),
        recent=collections.deque(calls(3), maxlen=3),
        box=types.SimpleNamespace(total=torch.zeros(3, 2)),
    )
    assert {"state.pair.1", "state.recent.2", "state.box.total"} < set(carried(check(model, *calls(6))))


def test_complex_state_is_carried():
    def forward(self, x):
        self.phase = self.phase * 1j + x
        return self.phase.real

    assert carried(check(module(forward, phase=torch.ones(3, 2, dtype=torch.complex64)), *calls())) == ["state.phase"]


def test_a_hidden_state_that_is_none_at_first_starts_as_zeros():
    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.hidden

    assert carried(check(module(forward, cell=nn.GRUCell(2, 2), hidden=None), *calls())) == ["state.hidden"]


def test_a_write_at_a_position_that_the_input_gives_is_state():
    def forward(self, x, position):
        self.rows[position] = x[0]
        return self.rows.sum(0)

    model = module(forward, rows=torch.zeros(4, 2))
    assert carried(check(model, *[(x, torch.tensor([n])) for n, x in enumerate(calls())])) == ["state.rows"]


def test_a_weight_that_the_model_writes_to_is_state_and_the_users_own_is_kept():
    model = module(lambda self, x: x * self.gain.data.mul_(2), gain=nn.Parameter(torch.ones(2)))
    Converted(model, calls()[0])
    assert model.gain.tolist() == [1, 1]
    assert carried(check(model, *calls())) == ["state.gain"]


def pastes(self, x):
    if self.canvas is None or self.canvas.shape[0] != x.shape[0] + 2:
        self.canvas = torch.full((x.shape[0] + 2, 2), -1.0)
    self.canvas[1:-1] = self.inner(x)
    return self.canvas.cumsum(0)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("shapes", [None, ANY_SIZE])
def test_a_canvas_whose_region_is_overwritten_is_not_state(warm, shapes):
    model = module(pastes, inner=nn.Linear(2, 2), canvas=None)
    if warm:
        model(calls()[0])
    canvas = model.canvas
    Converted(model, calls()[0], shapes=shapes)
    assert model.canvas is canvas
    assert carried(check(model, *calls(2), torch.randn(5 if shapes else 3, 2), shapes=shapes)) == []


def test_a_canvas_that_shows_what_a_larger_call_left_is_state():
    def forward(self, x):
        self.canvas[: x.shape[0]] = x
        return self.canvas.sum(0)

    converted = check(module(forward, canvas=torch.zeros(8, 2)), torch.randn(5, 2), *calls(1), shapes=ANY_SIZE)
    assert carried(converted) == ["state.canvas"]


def test_a_canvas_that_is_read_before_it_is_written_is_state():
    def forward(self, x):
        change = x - self.last
        self.last[:] = x
        return change

    assert carried(check(module(forward, last=torch.zeros(3, 2)), *calls())) == ["state.last"]


def test_what_is_only_kept_or_cached_is_not_state():
    def forward(self, x):
        if self.table is None or len(self.table) != len(x):
            self.table = torch.arange(x.shape[0])[:, None]
        self.kept, self.rows = x.softmax(0), x.shape[0]
        return self.kept + self.table

    assert carried(check(module(forward, table=None), *calls(2), torch.randn(6, 2), shapes=ANY_SIZE)) == []


def test_a_hook_that_holds_the_model_follows_the_copy():
    model = module(lambda self, x: self.inner(x) + self.found["inner"], inner=nn.Linear(2, 2), found={})
    model.inner.register_forward_hook(lambda layer, args, result: model.found.update(inner=result * 2))
    Converted(model, calls()[0])
    assert model.found == {}
    assert carried(check(model, *calls())) == []


def counts(self, x):
    self.memory = (self.memory or 0) + 1
    return self.inner(x) * self.memory


def grows(self, x):
    self.memory = x if self.memory is None else torch.cat([self.memory, x])
    return self.inner(x) + self.memory.mean(0)


def averages(self, x):
    self.memory = x if self.memory is None else 0.5 * (self.memory + x)
    return self.inner(self.memory)


def anchors(self, x):
    if self.memory is None:
        self.memory = x.clone()
    return self.inner(x - self.memory)


def remembers_a_number(self, x):
    result = self.inner(x) + (self.memory or 0)
    self.memory = (x > 100).sum().item() + 1
    return result


@pytest.mark.parametrize("forward", [counts, grows, averages, anchors, remembers_a_number])
def test_state_that_no_graph_can_carry_stays_in_python(forward):
    converted = check(module(forward, inner=nn.Linear(2, 2), memory=None), *calls())
    assert "self.memory" in converted.host.reason
    assert converted.graphs["inner"].calls >= 4
    with pytest.raises(ConversionError, match=r"self\.memory .* at .*test_state\.py:\d+"):
        Converted(module(forward, inner=nn.ReLU(), memory=None), calls()[0])


def test_a_size_that_the_first_call_fixes_stays_in_python():
    def forward(self, x):
        self.scale = self.scale or x.shape[0]
        return self.inner(x) * self.scale

    assert check(module(forward, inner=nn.Linear(2, 2), scale=None), *calls(1), torch.randn(5, 2), shapes=ANY_SIZE).host


def test_a_written_view_of_another_attribute_stays_in_python():
    def forward(self, x):
        self.window.add_(x)
        return self.inner(self.whole)

    whole = torch.zeros(5, 2)
    assert check(module(forward, inner=nn.Linear(2, 2), whole=whole, window=whole[1:4]), *calls()).host


def test_a_written_weight_is_state_beside_an_attribute_that_the_first_call_makes():
    def forward(self, x):
        self.gain.data *= 2
        self.last = x * self.gain
        return self.last

    assert carried(check(module(forward, gain=nn.Parameter(torch.ones(2))), *calls())) == ["state.gain"]
