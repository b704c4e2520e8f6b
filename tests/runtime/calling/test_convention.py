import collections
import dataclasses
import enum
import json
import subprocess
import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from onnxtrt import ConversionError, InputError
from onnxtrt.capture import capture
from onnxtrt.runtime.calling.python import from_dict
from tests.capture.support import Converted, check, module

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Scene:
    points: torch.Tensor
    scale: float


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


def x(*shape):
    return torch.randn(shape or (2, 3))


def reloaded(converted):
    graph = converted.graphs[""]
    data = json.loads(json.dumps(graph.captured.convention.to_dict(), allow_nan=False))
    graph.captured = dataclasses.replace(graph.captured, convention=from_dict(data))
    return converted


def test_inputs_and_outputs_are_named_by_their_paths():
    def forward(self, batch, scene):
        return {"scene": batch["levels"][0] + scene.points, "rest": [batch["levels"][1] * scene.scale, None]}

    found = check(module(forward), ({"levels": [x(), x()]}, Scene(x(), 2.0))).captured
    assert found.input_names == ["batch.levels.0", "batch.levels.1", "scene.points"]
    assert found.output_names == ["scene", "rest.0"]


def test_an_output_never_has_the_name_of_an_input():
    assert check(module(lambda self, mask: {"mask": mask + 1}), x()).captured.output_names == ["output.mask"]
    assert check(module(lambda self, output: output + 1), x()).captured.output_names == ["output_"]


def test_results_may_repeat_a_tensor_or_hold_inputs_weights_and_numbers():
    def forward(self, a):
        b = a + 1
        return b, b, a, self.weight, self.table, a.shape, a.shape[0] > 2, a.sum().item(), "text", 3, a.max(1)

    model = module(forward, weight=nn.Parameter(x()), table=x())
    converted = Converted(model, x(), shapes={"a": ((1, 3), (2, 3), (5, 3))})
    a = x(4, 3)
    got = converted(a)
    assert got[0] is got[1] and torch.equal(got[2], a) and torch.equal(got[3], model.weight)
    assert got[5:10] == (torch.Size([4, 3]), True, pytest.approx(a.sum().item()), "text", 3)
    assert torch.equal(got[10].indices, a.argmax(1))


def test_complex_tensors_cross_the_boundary_as_real_pairs():
    calls = [torch.randn(rows, 3, dtype=torch.complex64) for rows in (2, 4)]
    found = check(module(lambda self, z: (z * z).conj()), *calls, shapes={"z": ((1, 3), (2, 3), (4, 3))}).captured
    assert (found.signature.inputs[0].dtype, found.signature.inputs[0].high) == ("float32", (4, 3, 2))


def test_arguments_may_come_by_position_or_keyword_and_kwargs_may_be_left_out():
    model = module(lambda self, a, b, bias=None, squash=False, mask=None: (a - b + bias).tanh() if squash else a)
    a, b, bias, other = x(), x(), x(3), x(3)
    for converted in (Converted(model, (a, b), kwargs={"bias": bias, "squash": True}),) * 2:
        for got in (converted(a, b), converted(b=b, a=a), converted(a, b, bias, True, None)):
            assert torch.allclose(got, model(a, b, bias, True))
        assert torch.allclose(converted(a, b, bias=other), model(a, b, other, True))
        reloaded(converted)


def test_variable_arguments_are_numbered():
    model = module(lambda self, *parts, **named: parts[0] - parts[1] * named["gain"])
    assert check(model, (x(), x()), kwargs={"gain": x()}).captured.input_names == ["parts.0", "parts.1", "gain"]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (([x(), x()], 3), {}, "'times' is 3, but the model was converted for 2"),
        (([x(), x()], 2.0), {}, "'times' is 2.0"),
        (([x(), x()],), {}, "'times' is missing"),
        (([x()], 2), {}, "'items' is of length 1"),
        (([x(), None], 2), {}, "'items.1' is None, but the model was converted for a tensor"),
        (([x(), x()], 2), {"mask": x()}, "'mask' is a tensor, but the model was converted for None"),
        (([x(), x()], 2), {"colour": 1}, "'colour' is unexpected"),
        (([x(), x()], 2), {"times": 2}, "both by position and by keyword"),
        (([x(), x()], 2, None, 1), {}, "takes 3 positional arguments"),
    ],
)
def test_a_call_unlike_the_sample_is_refused(args, kwargs, message):
    model = module(lambda self, items, times=1, mask=None: (items[0] + items[1]) * times)
    with pytest.raises(InputError, match=message):
        Converted(model, ([x(), x()], 2))(*args, **kwargs)


def test_the_order_of_keys_is_checked_only_where_it_matters():
    a, b = x(), x()
    by_key = Converted(module(lambda self, d: d["a"] - d["b"]), ({"a": a, "b": b},))
    assert torch.equal(by_key({"b": b, "a": a}), a - b)
    by_order = Converted(module(lambda self, d: torch.cat(list(d.values()))), ({"a": a, "b": b},))
    with pytest.raises(InputError, match="order"):
        by_order({"b": b, "a": a})


def test_inputs_that_are_written_in_place_are_written():
    def forward(self, a, b):
        a[0] += b[1]
        b.clamp_(max=100)
        return a.sum()

    assert set(check(module(forward), (x(), x()), (x(), x() * 500)).captured.convention.written) == {"a", "b"}


def test_containers_that_the_model_fills_are_filled():
    def forward(self, a, cache, box):
        cache["keys"].append(a * 2)
        box.last = box.last + a
        return a + cache["keys"][0]

    check(module(forward), (x(), {"keys": [x()]}, types.SimpleNamespace(last=x())))


def test_a_saved_convention_returns_records_without_naming_any_class():
    def forward(self, scene, mode, limit):
        return Scene(scene.points + 1, 0.5), Pair(scene.points, None)

    sample = (Scene(x(), 1.0), Mode.FAST, float("inf"))
    converted = reloaded(Converted(module(forward), sample))
    scene, pair = converted(*sample)
    assert scene.points is scene["points"] is scene[0] and scene.scale == 0.5
    assert pair.low is pair["low"] is pair[0] and [*pair][1] is None
    with pytest.raises(InputError, match="'mode' is"):
        converted(sample[0], Mode.EXACT, float("inf"))


def test_arbitrary_python_in_a_call_cannot_be_saved():
    found = capture(module(lambda self, a, then: then(a)), (x(), lambda a: a + 1)).graphs[0]
    with pytest.raises(ConversionError, match="'then' holds a function"):
        found.convention.to_dict()


@pytest.fixture(scope="module")
def saved():
    model = module(lambda self, scene, bias: {"pair": Pair(scene.points + bias, 1.5)})
    return json.dumps(capture(model, (Scene(x(), 1.0),), {"bias": x()}).graphs[0].convention.to_dict())


@given(data=st.data(), junk=st.sampled_from([None, 1, -1, "os", "__class__", [], {}, [[]], {"group": "object"}]))
def test_a_damaged_convention_is_an_input_error_or_still_a_convention(saved, data, junk):
    damaged = holder = json.loads(saved)
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        holder = holder[key]
    holder[key] = junk
    try:
        assert from_dict(damaged).to_dict()["kind"] == "python"
    except InputError as error:
        assert "damaged" in str(error)


def test_loading_a_convention_does_not_import_the_tracer():
    code = "import sys, onnxtrt.runtime.calling.python; sys.exit(bool({'torch._dynamo', 'sympy'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_bounded_queue_keeps_its_bound():
    def forward(self, frame, recent):
        recent.append(frame * 2)
        return torch.stack(list(recent)).sum(0)

    converted = check(module(forward), (x(), collections.deque([x(), x()], maxlen=2)))
    with pytest.raises(InputError, match=r"recent\.maxlen"):
        converted(x(), collections.deque([x(), x()]))


class Slotted:
    __slots__ = ("points", "scale")

    def __init__(self, points, scale):
        self.points, self.scale = points, scale


def test_tensors_in_the_slots_of_an_object_are_inputs():
    scene = Slotted(x(), 2)
    converted = Converted(module(lambda self, shift, scene: scene.points * scene.scale + shift), (x(), scene))
    scene.points = x()
    torch.testing.assert_close(converted(torch.zeros(2, 3), scene), scene.points * 2)


def test_so_are_those_in_slots_within_slots():
    scene = Slotted(Slotted(x(), 1), 2)
    converted = Converted(module(lambda self, shift, scene: scene.points.points + shift), (x(), scene))
    scene.points.points = x()
    torch.testing.assert_close(converted(torch.zeros(2, 3), scene), scene.points.points)


def test_a_set_of_tensors_is_refused_rather_than_frozen():
    with pytest.raises(InputError, match="a set of tensors"):
        Converted(module(lambda self, shift, extra: shift + sum(extra)), (x(), {x()}))
