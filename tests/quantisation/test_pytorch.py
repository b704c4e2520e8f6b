"""Models that PyTorch's own tools have quantised."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as tools
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

import onnxtrt
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.fx.modules import use_plain_state_dict
from tests.quantisation.support import builds, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")
SHAPES = {"x": ((1, 3, 8, 8), (2, 3, 8, 8), (4, 3, 8, 8))}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantise, self.dequantise = tools.QuantStub(), tools.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.branch, self.add, self.cat = nn.Conv2d(8, 8, 3, padding=1), FloatFunctional(), FloatFunctional()
        self.pool, self.head = nn.MaxPool2d(2), nn.Linear(64, 10)

    def forward(self, x):
        x = self.stem(self.quantise(x))
        x = self.cat.cat([self.add.add_relu(x, self.branch(x)), x], 1)
        return self.dequantise(self.head(self.pool(x).flatten(1)))


def calibrated(model, *shape):
    with torch.no_grad():
        model(torch.randn(64, *shape))
    return model


def int8_modules():
    model = tools.fuse_modules(Net().eval(), [["stem.0", "stem.1", "stem.2"]])
    model.qconfig = tools.get_default_qconfig()
    return tools.convert(calibrated(tools.prepare(model), 3, 8, 8))


def trained(qconfig=None):
    model = tools.fuse_modules_qat(Net(), [["stem.0", "stem.1", "stem.2"]])
    model.qconfig = qconfig or tools.get_default_qat_qconfig()
    return calibrated(tools.prepare_qat(model), 3, 8, 8).eval().apply(tools.disable_observer)


def symmetric():
    fake = tools.FakeQuantize.with_args
    options = {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric, "quant_min": -127, "quant_max": 127}
    return trained(tools.QConfig(fake(**options), tools.default_per_channel_weight_fake_quant))


def by_fx():
    model = quantize_fx.prepare_fx(Net().eval(), tools.get_default_qconfig_mapping(), (torch.randn(2, 3, 8, 8),))
    return quantize_fx.convert_fx(calibrated(model, 3, 8, 8))


def assert_agrees(fast, model, x):
    with torch.no_grad():
        assert relative_error(fast(x).cpu(), model(x).numpy()) < 0.02


@pytest.mark.parametrize(
    "make",
    [int8_modules, lambda: torch.jit.trace(int8_modules(), torch.randn(2, 3, 8, 8)), by_fx, trained, symmetric],
    ids=["int8 modules", "traced", "fx", "training", "symmetric training"],
)
def test_it_becomes_one_engine_that_keeps_its_layers_in_int8(make):
    torch.manual_seed(0)
    model, x = make(), torch.randn(3, 3, 8, 8)
    before = model(x)
    fast = onnxtrt.convert(model, torch.randn(2, 3, 8, 8), shapes=SHAPES, fallback=False)
    assert torch.equal(model(x), before)
    assert_agrees(fast, model, x)
    (info,) = fast.report.quantisation
    assert [bool(layer.precision) for layer in info.layers] == [builds("Conv"), builds("Conv"), builds("MatMul")]
    assert bool(info.lost) != builds("Conv") and not info.calibration_calls


def test_dynamically_quantised_layers_run_in_int8():
    torch.manual_seed(0)
    model = tools.quantize_dynamic(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).eval())
    fast = onnxtrt.convert(model, torch.randn(2, 5, 32), fallback=False)
    assert_agrees(fast, model, 3 * torch.randn(2, 5, 32) + 1)
    assert fast.report.quantisation[0].matrix_share == builds("MatMul")


def test_the_other_quantised_layers():
    torch.manual_seed(0)
    layers = [
        nn.Conv1d(4, 8, 3, 2, 1),
        nn.LeakyReLU(0.2),
        nn.GroupNorm(2, 8),
        nn.Hardswish(),
        nn.LayerNorm(6),
        nn.ELU(),
    ]
    layers += [nn.Unflatten(2, (3, 2)), nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), nn.AvgPool2d(2), nn.Conv2d(4, 4, 1)]
    layers += [nn.BatchNorm2d(4), nn.ReLU6(), nn.Dropout(), nn.Tanh(), nn.Sigmoid()]
    model = nn.Sequential(tools.QuantStub(), *layers, tools.DeQuantStub()).eval()
    model.qconfig = tools.default_qconfig
    model = tools.convert(calibrated(tools.prepare(model), 4, 12))
    assert_agrees(onnxtrt.convert(model, torch.randn(2, 4, 12), fallback=False), model, torch.randn(2, 4, 12))


class Decomposed(nn.Module):
    """As `convert_pt2e` writes a linear layer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.randint(-127, 128, (8, 32), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(8, dtype=torch.float64) / 100)

    def forward(self, x):
        ops, ends = torch.ops.quantized_decomposed, (-127, 127, torch.int8)
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.02, 9, *ends), 0.02, 9, *ends)
        return nn.functional.linear(x, ops.dequantize_per_channel(self.levels, self.scales, None, 0, *ends))


def test_the_operators_of_pytorch_2s_quantisation():
    torch.manual_seed(0)
    fast = onnxtrt.convert(model := Decomposed().eval(), torch.randn(4, 32), fallback=False)
    assert_agrees(fast, model, 3 * torch.randn(4, 32))
    assert fast.report.quantisation[0].matrix_share == builds("MatMul")


def test_an_observer_that_is_still_on_is_named():
    with pytest.raises(onnxtrt.OnnxTrtError, match="disable_observer"):
        onnxtrt.convert(trained().apply(tools.enable_observer), torch.randn(2, 3, 8, 8), fallback=False)


def test_a_layer_can_be_kept_from_unpacking_for_its_state_dict():
    layer = torch.ao.nn.quantized.Conv2d(2, 2, 1)
    assert "weight" in layer.state_dict()
    use_plain_state_dict(layer)
    assert not layer.state_dict()


def test_packed_weights_never_go_to_a_gpu():
    gpu, model = torch.device("cuda", 0), int8_modules()
    assert Sandbox(Net(), True, gpu=gpu).gpu == gpu
    assert Sandbox(model, True, gpu=gpu).gpu is None
    assert Sandbox(torch.jit.trace(model, torch.randn(2, 3, 8, 8)), True, gpu=gpu).gpu is None


@pytest.mark.gpu
def test_traced_int8_modules_take_a_sample_on_the_gpu():
    torch.manual_seed(0)
    model, x = torch.jit.trace(int8_modules(), torch.randn(2, 3, 8, 8)), torch.randn(2, 3, 8, 8)
    fast = onnxtrt.convert(model, x.cuda())
    assert fast.report.engine_checked and relative_error(fast(x.cuda()).cpu(), model(x).numpy()) < 0.02


def test_packed_weights_are_not_taken_for_updated():
    old, new = (tools.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)).eval()) for _ in range(2))
    with pytest.raises(onnxtrt.InputError, match="packed"):
        onnxtrt.convert(old, torch.randn(2, 8)).update_weights(new.state_dict())
