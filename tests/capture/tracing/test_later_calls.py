"""Python that behaves on a later call as it did not on the sample."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import types

import numpy as np
import pytest
import torch
from torch import nn

from onnxtrt import ConversionError, InputError
from onnxtrt.runtime.calling.python import from_dict
from tests.capture.support import Converted, check, module

ROWS = {"x": ((1, 4), (3, 4), (64, 4))}
STEPS = 0


def net(forward, **attributes):
    torch.manual_seed(0)
    return module(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **attributes)


def follows(make, calls, **options):
    """Converts one model and compares it with another, since a copy would share what lies outside it."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    reference = make()
    with torch.no_grad():
        expected = [reference(*call).clone() for call in calls]
    converted = Converted(make(), calls[0], **options)
    for call, result in zip(calls, expected, strict=True):
        torch.testing.assert_close(converted(*call), result)
    return converted


def catches(self, x):
    try:
        x = x / 50 if x.max() > 1e4 else x
    except Exception:
        print("skipped")
    return self.a(x)


def suppresses(self, x):
    with contextlib.suppress(RuntimeError):
        x = x / 50 if x.max().item() > 1e4 else x
    return self.a(x)


def catches_numpy(self, x):
    try:
        scale = max(float(x.numpy().max()), 1e4) / 1e4
    except RuntimeError:
        scale = 1.0
    return self.a(x / scale)


def catches_an_assertion(self, x):
    try:
        assert x.max().item() < 1e4
    except AssertionError:
        x = x / 50
    return self.a(x)


def catches_a_solver(self, x):
    try:
        torch.linalg.cholesky(torch.eye(4) * (1e4 - x.max()))
    except torch.linalg.LinAlgError:
        x = x / 50
    return self.a(x)


def as_text(spell):
    return lambda self, x: self.b(x) if "12" in spell((x > 1e4).sum()) else self.a(x)


SPELLINGS = [str, "{}".format, lambda n: f"{n.item():d}", lambda n: "%s" % n.item(), lambda n: repr([n.tolist()])]  # noqa: UP031


@pytest.mark.parametrize("forward", [catches_numpy, catches_an_assertion, catches_a_solver, *map(as_text, SPELLINGS)])
def test_a_choice_on_values_that_leaves_no_guard_stays_in_python(forward):
    converted = check(net(forward), torch.randn(3, 4), torch.full((3, 4), 2e4))
    assert "test_later_calls.py" in converted.host.source


@pytest.mark.parametrize("forward", [catches, suppresses])
def test_a_branch_under_a_handler_keeps_both_sides(forward):
    assert check(net(forward), torch.randn(3, 4), torch.full((3, 4), 2e4)).captured.forks


@pytest.mark.parametrize("spell", [lambda x: str(x.shape), lambda x: f"{x.shape[0]}", lambda x: "%d" % len(x)])  # noqa: UP031
def test_a_size_as_text_is_not_baked_in(spell):
    model = net(lambda self, x: self.b(x) if "37" in spell(x) else self.a(x))
    assert check(model, torch.randn(3, 4), torch.randn(37, 4), shapes=ROWS).host


@pytest.mark.parametrize(
    "test",
    [
        lambda x: (x.max() > 1e4).item() is True,
        lambda x: (x.shape[0] != 37) is False,
        lambda x: isinstance(x.shape[0], int) and x.shape[0] == 37,
        lambda x: type(largest := x.max().item()) is float and largest > 1e4,
    ],
)
def test_a_symbolic_number_passes_for_a_plain_one(test):
    model = net(lambda self, x: self.b(x) if test(x) else self.a(x))
    converted = check(model, torch.randn(3, 4), torch.full((37, 4), 2e4), shapes=ROWS)
    assert converted.host or converted.captured.forks
    assert not {"isinstance", "type"} & globals().keys()


def test_a_size_without_a_hash_is_not_taken_for_a_missing_key():
    def forward(self, x):
        try:
            return self.a(x) * self.gains[x.shape[0]]
        except Exception:
            return self.a(x)

    check(net(forward, gains={37: 2}), torch.randn(3, 4), torch.randn(37, 4), shapes=ROWS)


def test_messages_and_errors_that_pytorch_raises_too_need_no_python():
    def forward(self, x):
        torch._assert(x.shape[1] == 4, f"wrong shape {x.shape}")
        message = f"{x.shape[0]:3d} rows, mean {x.mean().item():.2f}"
        logging.getLogger(__name__).warning("%s %s", message, x.shape)
        print(x.shape, x.sum())
        try:
            return self.a(x.view(-1, 2, 2, 0))
        except RuntimeError:
            return self.a(x) * (f"{self.level}" == "2")

    model = net(forward, level=torch.tensor(2))
    host = check(model, torch.randn(3, 4), torch.randn(5, 4), shapes=ROWS).host
    assert host is None, (host.reason, host.source)


def test_a_table_that_is_cached_under_a_size_as_text_is_computed_in_the_graph():
    def forward(self, x):
        return x + self.ramps.setdefault(f"{x.shape[0]} rows", torch.arange(x.shape[0])[:, None])

    assert check(module(forward, ramps={}), torch.randn(3, 4), torch.randn(5, 4), shapes=ROWS).host is None


def test_a_model_can_recognise_the_tensor_of_its_last_call():
    def forward(self, x):
        layer, self.last = self.b if x is self.last else self.a, x
        return layer(x)

    x, y = torch.randn(2, 3, 4)
    follows(lambda: net(forward, last=None), [x, y, y, x])


@pytest.mark.parametrize("same", [lambda x, y: x is y, lambda x, y: id(x) == id(y)])
@pytest.mark.parametrize("order", [1, -1])
def test_one_tensor_given_twice_takes_its_own_branch(same, order):
    x, y = torch.randn(2, 3, 4)
    forward = lambda self, x, y: self.a(x) if same(x, y) else self.a(x) + self.b(y)  # noqa: E731
    assert follows(lambda: net(forward), [(x, x), (x, y)][::order]).host


def test_one_graph_refuses_a_tensor_twice_only_where_it_matters():
    x, y = torch.randn(2, 3, 4)
    attention = module(lambda self, x, y: self.attend(x, x if x is y else y, y)[0], attend=nn.MultiheadAttention(4, 2))
    assert check(attention, (x, x), (x, y)).host is None
    for forward in (lambda self, x, y: x * 2 if x is y else x - y, lambda self, x, y: x.add_(1) * y):
        convention = check(module(forward), (x, y)).captured.convention
        with pytest.raises(InputError, match="given twice"):
            from_dict(json.loads(json.dumps(convention.to_dict()))).bind((x, x), {})
        with pytest.raises(ConversionError, match="same tensor"):
            Converted(module(forward), (x, x))


def every_twelfth(step, **attributes):
    return net(lambda self, x: self.b(x) if step(self) % 12 == 0 else self.a(x), **attributes)


def bump(holder):
    holder.count += 1
    return holder.count


@dataclasses.dataclass(slots=True)
class Slotted:
    count: object = 0


def in_slots():
    return every_twelfth(lambda self: bump(self.box.inner), box=types.SimpleNamespace(inner=Slotted()))


def behind_a_method():
    return net(lambda self, x: self.a(x) * self.tick(), tick=types.MethodType(bump, Slotted()))


def in_a_variable():
    count = 0

    def step(self):
        nonlocal count
        count += 1
        return count

    return every_twelfth(step)


def in_a_list():
    seen = []
    return every_twelfth(lambda self: seen.append(1) or len(seen))


def in_a_tensor():
    count = torch.zeros(())
    return net(lambda self, x: self.a(x) * (count.add_(1) > 11))


def in_a_replaced_tensor():
    kept = {"largest": torch.zeros(())}

    def forward(self, x):
        kept["largest"] = torch.maximum(kept["largest"], x.max())
        return self.a(x) * (kept["largest"] < 1e3)

    return net(forward)


def in_an_array():
    count = np.zeros(1)
    return every_twelfth(lambda self: np.add(count, 1, out=count)[0])


def in_the_class():
    model = every_twelfth(lambda self: bump(type(self)))
    type(model).count = 0
    return model


def next_step(self):
    global STEPS
    STEPS += 1
    return STEPS


def in_a_global():
    global STEPS
    STEPS = 0
    return every_twelfth(next_step)


def in_an_iterator():
    return every_twelfth(lambda self: next(self.steps), steps=itertools.count(1))


def in_an_iterator_outside():
    steps = iter(range(1, 99))
    return every_twelfth(lambda self: next(steps))


def behind_a_built_in_method():
    return every_twelfth(lambda self: self.tick(), tick=itertools.count(1).__next__)


def in_a_hook():
    model, box = net(lambda self, x: self.b(self.a(x))), Slotted()
    model.a.register_forward_hook(lambda layer, args, result: -result if bump(box) % 12 == 0 else None)
    return model


@pytest.mark.parametrize(
    "make",
    [
        in_slots,
        behind_a_method,
        in_a_variable,
        in_a_list,
        in_a_tensor,
        in_a_replaced_tensor,
        in_an_array,
        in_the_class,
        in_a_global,
        in_an_iterator,
        in_an_iterator_outside,
        behind_a_built_in_method,
        in_a_hook,
    ],
)
def test_state_is_followed_wherever_it_is_kept_and_converting_does_not_advance_it(make):
    calls = torch.randn(14, 3, 4)
    calls[5] *= 1e4
    assert follows(make, calls).host


def test_a_tensor_in_slots_is_carried_by_the_graph():
    def forward(self, x):
        self.box.count = self.box.count + x
        return self.a(self.box.count)

    assert check(net(forward, box=Slotted(torch.zeros(3, 4))), *torch.randn(3, 3, 4)).captured.state


def test_a_generator_is_refused():
    steps = (step for step in range(1, 99))
    with pytest.raises(InputError, match="generator"):
        Converted(every_twelfth(lambda self: next(steps)), torch.randn(3, 4))


def test_hooks_that_only_record_leave_one_graph_and_a_note():
    seen, features = [], {}
    model = net(lambda self, x: self.b(self.a(x)) + features["a"])
    model.a.register_forward_hook(lambda layer, args, result: features.update(a=result))
    model.b.register_forward_hook(lambda layer, args, result: seen.append(result.mean().item()))
    converted = Converted(model, torch.randn(3, 4))
    assert (converted.host, seen, features) == (None, [], {})
    assert "hooks on 'a', 'b' no longer run" in converted.captured.notes[0]


class Recorder:
    def __call__(self, layer, args, result):
        self.last = result


def hooked(way):
    torch.manual_seed(0)
    recorder, last = Recorder(), None

    def keep(layer, args, result):
        nonlocal last
        last = result

    def forward(self, x):
        y = self.backbone(x)
        return y if x.any() else y + read(self)

    model = net(forward, backbone=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), found={})
    hook, read = {
        "object": (recorder, lambda self: recorder.last),
        "variable": (keep, lambda self: last),
        "attribute": (lambda *args: setattr(model, "last", args[2]), lambda self: self.last),
        "partial": (functools.partial(lambda to, *args: to.update(y=args[2]), model.found), lambda s: s.found["y"]),
    }[way]
    model.backbone[0].register_forward_hook(hook)
    return model


@pytest.mark.parametrize("way", ["object", "variable", "attribute", "partial"])
def test_python_around_the_parts_can_read_a_hooks_result(way):
    converted = follows(lambda: hooked(way), [torch.randn(3, 4), torch.zeros(3, 4)])
    assert converted.graphs["backbone.1"].calls


@pytest.mark.filterwarnings("ignore:onnxtrt")
@pytest.mark.parametrize(
    "change",
    [
        lambda part, outer: part.inner.weight.data.mul_(2),
        lambda part, outer: part.state_dict()["inner.bias"].data.zero_(),
        lambda part, outer: setattr(part.inner.bias, "data", torch.ones(4)),
        lambda part, outer: part.inner.bias.detach().numpy().fill(1),
        lambda part, outer: part.table["gains"].append(2),
        lambda part, outer: part.table["shift"].add_(1),
        lambda part, outer: bump(part.box),
        lambda part, outer: bump(outer),
        lambda part, outer: setattr(part, "inner", nn.Identity()),
        lambda part, outer: part.inner.register_forward_hook(lambda *args: -args[2]),
    ],
)
def test_a_part_that_changes_on_the_inside_runs_in_pytorch(change):
    def make():
        outer = Slotted()

        def inner(self, x):
            return self.inner(x) * self.table["gains"][-1] + self.table["shift"] + self.box.count + outer.count

        def forward(self, x):
            if not x.any():
                change(self.part, outer)
            return self.part(x)

        torch.manual_seed(0)
        part = module(inner, inner=nn.Linear(4, 4), table={"gains": [1], "shift": torch.zeros(4)}, box=Slotted())
        return module(forward, part=part)

    x = torch.randn(3, 4)
    converted = follows(make, [x, torch.zeros(3, 4), x])
    assert converted.graphs["part"].calls == len(converted.host._replays) + 1


@pytest.mark.filterwarnings("ignore:onnxtrt")
def test_resetting_undoes_a_write_that_no_trial_made():
    x = torch.randn(3, 4)
    converted = Converted(net(lambda self, x: self.a(x) if x.any() else self.a.weight.data.zero_()), x)
    first = converted(x)
    converted(x * 0)
    converted.host.reset_state()
    assert torch.equal(converted(x), first) and converted.host.model.a.weight.any()
