import json
import math
import sys

import numpy as np
import pytest
import torch
from onnxscript import opset20 as op
from torch.autograd import Function

import onnxtrt
from onnxtrt.capture.tracing.opaque import intercept_opaque_calls
from onnxtrt.runtime.calling.saved_calls import call_from_dict, call_to_dict
from onnxtrt.symbolic.graphs import TORCH_SCATTER
from onnxtrt.symbolic.registry import registered
from tests.exporting.support import check, exported, integers, noise, operators, run

LIBRARY = torch.library.Library("opaque_tests", "FRAGMENT")
OPS = torch.ops.opaque_tests


def kernel(schema):
    """Register a function as C++ extensions do, with no fake kernel."""

    def register(function):
        LIBRARY.define(function.__name__ + schema)
        LIBRARY.impl(function.__name__, function, "CompositeImplicitAutograd")

    return register


@kernel("(Tensor x, int width, float scale) -> (Tensor, Tensor)")
def reshaping(x, width, scale):
    rows = x.numpy()
    return torch.tensor(np.resize(rows[::3], (len(rows[::3]), width)) * scale), torch.tensor(
        np.outer(rows[:, 0], rows[:, 1]).ravel()
    )


@kernel("(Tensor x) -> Tensor")
def positives(x):
    return torch.tensor(x.numpy()[x.numpy() > 0])


@kernel("(Tensor x, Tensor(a!) out) -> ()")
def accumulate(x, out):
    out.numpy()[:] += np.cumsum(x.numpy())


@kernel("(Tensor x) -> Tensor")
def doubled(x):
    return x * 2


@kernel("(Tensor x, Tensor lengths) -> Tensor")
def totals(x, lengths):
    assert lengths.numpy().sum() == len(x)
    return torch.stack([piece.sum() for piece in x.split(lengths.tolist())])


@kernel("(Tensor x) -> Tensor")
def fickle(x):
    return x[: 1 if x.numpy().max() > 100 else 2].clone()


@torch.library.custom_op("opaque_tests::ramp", mutates_args=())
def ramp(length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.arange(length, dtype=dtype, device=device)


ramp.register_fake(lambda length, dtype, device: torch.empty(length, dtype=dtype, device=device))


class Peaks(Function):
    @staticmethod
    def forward(ctx, x, axis):
        return torch.from_numpy(np.maximum.accumulate(x.numpy(), axis)), None


peaks = Peaks.apply


def test_output_shapes_follow_dynamic_sizes():
    def model(x):
        strided, outer = OPS.reshaping(x + 1, x.shape[0], 0.5)
        return strided + torch.arange(strided.shape[0])[:, None], outer.view(x.shape[0], -1) * 2

    check(model, noise(7, 2), noise(4, 2), noise(20, 2), in_pytorch=["opaque_tests::reshaping"])


def test_output_shapes_may_depend_on_data():
    check(lambda x: OPS.positives(x) + 1, noise(8), -noise(8).abs(), in_pytorch=["opaque_tests::positives"])


def test_an_operator_may_write_to_its_argument():
    def model(x):
        out = x * 2
        OPS.accumulate(x, out)
        return out + 1

    check(model, noise(5), in_pytorch=["opaque_tests::accumulate"])


def test_a_traceable_operator_is_translated():
    assert operators(check(OPS.doubled, noise(3))) == {"Mul"}


def test_real_arguments_are_used_where_made_up_ones_do_not_suit():
    call = noise(5), torch.tensor([5, 0, 0, 0])
    with pytest.raises(onnxtrt.ConversionError, match="opaque_tests::totals cannot be traced"):
        exported(OPS.totals, call)
    check(OPS.totals, call, in_pytorch=["opaque_tests::totals"], rehearse=True)


def test_an_unforeseen_shape_is_an_error():
    with pytest.raises(onnxtrt.ConversionError, match=r"returned shapes \[\[1\]\]"):
        run(exported(OPS.fickle, (noise(4),)), [noise(4) + 200])


def test_an_opaque_operator_can_be_given_a_symbolic_function(monkeypatch):
    monkeypatch.setattr(registered, "functions", {})
    onnxtrt.register_symbolic("opaque_tests::positives", lambda x: op.Compress(x, op.Greater(x, 0)))
    assert "Compress" in operators(check(OPS.positives, noise(8)))


def test_an_untraceable_function_runs_in_pytorch():
    result = check(
        lambda x: peaks(peaks(x, 0)[0] * -1, 1)[0], noise(4, 3), noise(9, 3), in_pytorch=["Peaks", "Peaks#2"]
    )
    assert call_to_dict(result.calls["Peaks"])["python"] == "Peaks"


def test_a_function_that_writes_through_numpy_is_seen_to():
    class Sorts(Function):
        @staticmethod
        def forward(ctx, x):
            x.numpy().sort()

    def model(x):
        y = x * 2
        Sorts.apply(y)
        return y + 1

    check(model, noise(6), in_pytorch=["Sorts"])


def test_a_function_that_branches_on_a_dynamic_size_runs_in_pytorch():
    class Sized(Function):
        @staticmethod
        def forward(x):
            return x * (2 if x.shape[0] > 4 else 3)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

    check(Sized.apply, noise(3), noise(8), in_pytorch=["Sized"])
    check(Sized.apply, noise(3))


def test_a_traceable_function_may_find_two_sizes_equal():
    class Sum(Function):
        @staticmethod
        def forward(ctx, x, y):
            return x + y

    check(Sum.apply, (noise(3), noise(3)), (noise(5), noise(5)))


def test_a_functions_own_symbolic_is_honoured():
    class Softsign(Function):
        @staticmethod
        def forward(ctx, x, scale):
            return torch.from_numpy(x.numpy() / (1 + abs(x.numpy())) * scale)[None]

        @staticmethod
        def symbolic(g, x, scale):
            scaled = g.op("Mul", g.op("Softsign", x), g.op("Constant", value_t=torch.tensor(scale)))
            return g.op("Unsqueeze", scaled, axes_i=[0])

    assert operators(check(lambda x: Softsign.apply(x, 2.0), noise(4), noise(7))) == {"Softsign", "Mul", "Unsqueeze"}


@pytest.mark.parametrize("traceable", [True, False])
def test_a_symbolic_that_names_a_plugin_gives_way_to_forward(traceable):
    class Plugin(Function):
        @staticmethod
        def forward(ctx, x):
            return x.tanh() if traceable else torch.from_numpy(np.tanh(x.numpy()))

        @staticmethod
        def symbolic(g, x):
            return g.op("vendor::Squash", x)

    result = check(Plugin.apply, noise(4), in_pytorch=[] if traceable else ["Plugin"])
    assert all("vendor::Squash" in call.reason for call in result.calls.values())


def test_nothing_stays_patched():
    def patched():
        classes = (type(Function), Function, torch.nn.RNNBase, torch.nn.LSTM)
        return [dict(vars(item)) for item in classes], torch._C._len_torch_function_stack()

    before = patched()
    with pytest.raises(KeyError), intercept_opaque_calls():
        raise KeyError
    assert patched() == before


def scatter_by_hand(name, src, index, size):
    """What torch_scatter documents, for a 2-D source and a 1-D index along the rows."""
    fold = {"sum": torch.sum, "mul": torch.prod, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[name]
    values, places = torch.full((size, src.shape[1]), float(name == "mul")), torch.full((size, src.shape[1]), len(src))
    for row in index.unique():
        members = (index == row).nonzero()[:, 0]
        values[row] = fold(src[members], 0)
        places[row] = members[(src[members] == values[row]).int().argmax(0)]
    return (values, places) if name in ("max", "min") else values


@pytest.mark.parametrize("name", ["sum", "mul", "mean", "max", "min"])
def test_torch_scatter_operators_are_translated_exactly(name):
    scatter = TORCH_SCATTER[f"torch_scatter::scatter_{name}"]
    calls = [(noise(rows, 3).round(), integers(0, 4, rows) * 2) for rows in (9, 2, 20)]
    for src, index in calls:
        torch.testing.assert_close(scatter(src, index, -2, None, 9), scatter_by_hand(name, src, index, 9))
    check(lambda src, index: [scatter(src, index, 0, None, size) for size in (9, None)], *calls)


def saved(function, x):
    (call,) = exported(function, (x,), (torch.cat([x, x]),)).calls.values()
    return call, json.loads(json.dumps(call_to_dict(call), allow_nan=False))


def test_a_saved_call_computes_the_same():
    call, data = saved(lambda x: OPS.reshaping(x, x.shape[0], math.inf), noise(5, 2))
    inputs = noise(7, 2), torch.tensor(7)
    torch.testing.assert_close(call_from_dict(data)(*inputs), call(*inputs))


def test_a_saved_call_keeps_its_types_and_names_its_module():
    _, data = saved(lambda x: ramp(x.shape[0], torch.float64, x.device), noise(5))
    torch.testing.assert_close(call_from_dict(data)(torch.tensor(4)), [torch.arange(4, dtype=torch.float64)])
    assert data["module"] == __name__


@pytest.mark.gpu
def test_calls_run_on_the_device_of_their_inputs():
    window, _ = saved(lambda x: ramp(x.shape[0], torch.float32, x.device), noise(5))
    host_only, _ = saved(OPS.positives, noise(5))
    assert window(torch.tensor(4).cuda())[0].is_cuda
    torch.testing.assert_close(host_only(noise(5).cuda()), [OPS.positives(noise(5)).cuda()])


def test_a_missing_operator_names_the_module_without_importing_it():
    _, data = saved(OPS.positives, noise(5))
    with pytest.raises(onnxtrt.InputError, match=r"elsewhere::thing, which is not registered: import colorsys"):
        sys.modules.pop("colorsys", None)
        call_from_dict(data | {"operator": "elsewhere::thing.default", "module": "colorsys"})
    assert "colorsys" not in sys.modules


@pytest.mark.parametrize(
    "operator",
    [
        "aten::from_file.default",
        "aten::save.default",
        "aten::_print.default",
        "aten::set_.source_Tensor",
        "prim::Print.default",
    ],
)
def test_operators_with_side_effects_are_refused(operator):
    _, data = saved(OPS.positives, noise(5))
    with pytest.raises(onnxtrt.InputError, match="side effects"):
        call_from_dict(data | {"operator": operator})


@pytest.mark.parametrize(
    "damage",
    [
        *({"operator": 3}, {"operator": "os.system"}, {"module": "a b"}, {"args": None}, {"args": [{"tensor": 5}]}),
        *({"args": [{"constant": "torch.load"}]}, {"args": [{}]}, {"kwargs": []}, {"shapes": [[{"factors": []}]]}),
    ],
)
def test_damaged_calls_are_refused(damage):
    _, data = saved(OPS.positives, noise(5))
    with pytest.raises(onnxtrt.InputError, match="damaged"):
        call_from_dict(data | damage)
