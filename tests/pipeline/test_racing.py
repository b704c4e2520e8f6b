"""Layers that are handed to other kernels. Without a GPU the times are made up, and all else is real."""

import types

import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.build import Builder
from onnxtrt.core import true_fp32
from onnxtrt.core.segments import TENSORRT, TORCH
from onnxtrt.kernels import hot_layers
from onnxtrt.pipeline import converting, racing, tuning
from onnxtrt.pipeline.racing import heats
from onnxtrt.surgery.hot_layers import find_layers
from tests.graphs import network, normal


class Blocks(nn.Module):
    """A depthwise and a grouped convolution, each inside a residual connection, and then attention over the pixels."""

    def __init__(self, width=16, window=5):
        super().__init__()
        self.stem, self.mix = nn.Conv2d(3, width, 1), nn.Conv2d(width, width, 1)
        self.depthwise = nn.Conv2d(width, width, window, padding=window // 2, groups=width)
        self.grouped = nn.Conv2d(width, width, 3, padding=1, groups=4)
        self.project = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.mix(self.depthwise(x))
        x = (x + self.mix(self.grouped(x).relu())).flatten(2).mT
        heads = (layer(x).unflatten(2, (2, -1)).transpose(1, 2) for layer in self.project[:3])
        return self.project[3](nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


@pytest.fixture
def others_win(monkeypatch):
    """Makes every layer worth a heat, and TensorRT the slower in each."""
    timed = heats.seconds_of

    def seconds_of(job, segments):
        timed(job, segments) if job.has_gpu else None
        choices = [a.s.decode() for node in segments[0].network.nodes for a in node.attribute if a.name == "choice"]
        is_attention = any(node.op_type == hot_layers.ATTENTION for node in segments[0].network.nodes)
        winner = hot_layers.PYTORCH if is_attention else hot_layers.CUDNN  # these run on the CPU too
        return [1e-5 if choices == [winner] else 1e-3]

    monkeypatch.setattr(racing, "can_race", lambda task: True)
    monkeypatch.setattr(heats, "_LEAST_WORK", 0)
    monkeypatch.setattr(heats, "seconds_of", seconds_of)
    monkeypatch.setattr(heats, "_seam_seconds", lambda *arguments: 0)
    monkeypatch.setattr(racing, "_milliseconds", lambda task, executors: [9.0, 1.0])


@pytest.fixture
def any_other_wins(others_win, monkeypatch):
    """Triton and cuBLASLt beat TensorRT too."""
    monkeypatch.setattr(heats, "seconds_of", lambda job, segments: [1e-5 if segments[0].backend == TORCH else 1e-3])


def converted(**options):
    torch.manual_seed(0)
    model, x = Blocks().eval(), torch.randn(2, 3, 6, 7)
    return model, x, onnxtrt.convert(model, x, precision="fp16", **options)


def test_other_kernels_serve_and_the_model_stays_one_engine(others_win, tmp_path):
    model, x, fast = converted()
    assert sorted(name for entry in fast.report.kernels for name in entry.modules) == ["", "depthwise", "grouped"]
    assert all(entry.microseconds < entry.tensorrt_microseconds for entry in fast.report.kernels)
    assert [segment.backend for segment in fast.report.segments] == [TENSORRT]
    part = fast._runners[0].part
    assert [segment.backend for segment in part.segments] == [TENSORRT, TORCH] * 3 + [TENSORRT]
    crossing = {value.name for segment in part.segments[1:] for value in segment.network.inputs}
    assert all(name.endswith("~rows") for name in crossing)
    fast.save(tmp_path / "m.engine")
    assert (tmp_path / "m.engine").read_bytes() == part.bare_plan.data
    fast.save(tmp_path / "m.onnxtrt")
    loaded, other = onnxtrt.load(tmp_path / "m.onnxtrt"), torch.randn_like(x)
    assert loaded.report.kernels == fast.report.kernels and len(loaded._runners[0].part.segments) == 7
    for each in (fast, loaded):
        torch.testing.assert_close(each(other), model(other), rtol=0, atol=2e-3)


class Norms(nn.Module):
    """A group norm with SiLU, an instance norm with ReLU, and a depthwise convolution with a layer norm."""

    def __init__(self, width=12):
        super().__init__()
        self.mix = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(3))
        self.group, self.instance = nn.GroupNorm(3, width), nn.InstanceNorm2d(width, affine=True)
        self.depthwise, self.layer = nn.Conv2d(width, width, 3, groups=width), nn.LayerNorm(width)
        self.head = nn.Linear(width, 4)
        for weight in (*self.group.parameters(), *self.instance.parameters(), *self.layer.parameters()):
            nn.init.uniform_(weight, 0.5, 1.5)

    def forward(self, x):
        x = nn.functional.silu(self.group(self.mix[0](x)))
        x = self.mix[2]((2 * self.instance(self.mix[1](x)) + 0.5).relu())
        return self.head(self.layer(self.depthwise(x).permute(0, 2, 3, 1)))


def test_norms_are_fused_with_their_neighbours(any_other_wins, triton_runs):
    torch.manual_seed(0)
    model, x = Norms().eval(), torch.randn(2, 12, 6, 5)
    fast = onnxtrt.convert(model, x, precision="fp16")
    replaced = {name: entry.operator for entry in fast.report.kernels for name in entry.modules}
    assert replaced == {"group": "GroupNorm", "instance": "GroupNorm", "depthwise": "Convolution"}
    left = {node.op_type for segment in fast._runners[0].part.segments for node in segment.network.nodes}
    assert not left & {"Sigmoid", "Relu", "InstanceNormalization"}
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=2e-2)


def test_a_gelu_is_handed_over_with_its_product(any_other_wins):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 40), nn.GELU("tanh"), nn.Linear(40, 8)).eval()
    fast = onnxtrt.convert(model, x := torch.randn(2, 5, 16), precision="fp16")
    assert [(entry.operator, entry.modules) for entry in fast.report.kernels] == [
        ("Linear", ["3"]),
        ("LinearGelu", ["1"]),
    ]
    assert [segment.backend for segment in fast._runners[0].part.segments] == [TENSORRT, TORCH, TENSORRT]
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=3e-3)


class Products(nn.Module):
    """Linear layers with a ReLU, with a residual before a norm, with a gate, and one too small to matter."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(16, 48), nn.Linear(48, 16), nn.Linear(16, 16, bias=False)
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 1)

    def forward(self, x):
        x = self.norm(x + self.down(self.up(x).relu()))
        return self.head(self.gate(x).tanh() * x)


def test_tensorrt_is_timed_with_a_products_epilogue_and_cublas_without(any_other_wins, monkeypatch):
    timed, passes, seconds_of = set(), set(), heats.seconds_of

    def logged(job, segments):
        timed.add(" ".join(node.op_type for node in segments[0].network.nodes if node.op_type != "Reshape"))
        return seconds_of(job, segments)

    def seam_seconds(job, layer, *more):
        passes.add((layer.origin.module, layer.epilogue and layer.epilogue.feeds_norm))
        return 0

    monkeypatch.setattr(heats, "seconds_of", logged)
    monkeypatch.setattr(heats, "_seam_seconds", seam_seconds)
    torch.manual_seed(0)
    fast = onnxtrt.convert(model := Products().eval(), x := torch.randn(2, 5, 16), precision="fp16")
    assert timed == {"Linear", "MatMul Add Relu", "MatMul Add Add", "MatMul Tanh Mul"}
    assert passes == {("up", None), ("down", True), ("gate", False)}
    assert sorted(name for entry in fast.report.kernels for name in entry.modules) == ["down", "gate", "up"]
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=3e-3)


class Rotated(nn.Module):
    """Attention whose query is computed after its heads are split, as with rotary positions."""

    def __init__(self):
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(2, (2, -1)).transpose(1, 2) for layer in self.project[:3])
        mixed = nn.functional.scaled_dot_product_attention(q.sin(), k.cos(), v)
        return self.project[3](mixed.transpose(1, 2).flatten(2))


def test_a_computed_query_arrives_with_each_tokens_heads_side_by_side(others_win, monkeypatch):
    strides, attend = set(), nn.functional.scaled_dot_product_attention
    spy = {"scaled_dot_product_attention": lambda q, *a, **k: strides.add(q.stride()) or attend(q, *a, **k)}
    monkeypatch.setattr(hot_layers, "F", types.SimpleNamespace(**vars(nn.functional) | spy))
    torch.manual_seed(0)
    fast = onnxtrt.convert(model := Rotated().eval(), x := torch.randn(3, 5, 16), precision="fp16")
    assert strides == {(80, 8, 16, 1)}
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=3e-3)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x, visible):
        heads = (layer(x).unflatten(2, (2, -1)).transpose(1, 2) for layer in self.project[:3])
        mixed = nn.functional.scaled_dot_product_attention(*heads, visible[:, None, None])
        return self.project[3](mixed.transpose(1, 2).flatten(2))


def test_attention_is_handed_over_with_its_mask(any_other_wins, triton_runs):
    torch.manual_seed(0)
    model, x, visible = Masked().eval(), torch.randn(2, 150, 16), torch.rand(2, 150) < 0.7
    fast = onnxtrt.convert(model, (x, visible), precision="fp16")
    assert [(entry.operator, entry.kernel, len(entry.shapes)) for entry in fast.report.kernels] == [
        ("Attention", "Triton", 5),
        ("Linear", "cuBLASLt", 3),
    ]
    visible[0], visible[1, :100] = False, False
    torch.testing.assert_close(fast(x, visible), model(x, visible), rtol=0, atol=3e-3)


def test_a_wrong_kernel_is_not_used(others_win, monkeypatch):
    wrong = types.SimpleNamespace(**vars(nn.functional) | {"conv2d": lambda *a, **k: -9 * torch.conv2d(*a, **k)})
    monkeypatch.setattr(hot_layers, "F", wrong)
    model, x, fast = converted()
    assert not fast.report.kernels and any("does not pass its check with them" in n for n in fast.report.notes)
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=2e-3)


def test_kernels_that_do_not_speed_up_the_whole_model_are_not_used(others_win, monkeypatch):
    monkeypatch.setattr(racing, "_milliseconds", lambda task, executors: [1.0, 1.0])
    assert len(converted()[2]._runners[0].part.segments) == 1


@pytest.mark.parametrize("without_attention, operators", [(0.5, {"Convolution"}), (0.9, {"Convolution", "Attention"})])
def test_if_the_model_gains_less_than_its_layers_the_main_operator_is_tried_alone(
    others_win, monkeypatch, without_attention, operators
):
    times = iter([[1.0, 0.8], [1.0, without_attention]])
    monkeypatch.setattr(racing, "_milliseconds", lambda task, executors: next(times))
    model, x, fast = converted()
    assert {entry.operator for entry in fast.report.kernels} == operators
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=2e-3)


def test_a_failure_in_the_heats_costs_only_the_other_kernels(others_win, monkeypatch):
    def out_of_memory(self, info):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(heats.Heats, "wins_in", out_of_memory)
    report = converted()[2].report
    assert report.passed and "Other kernels could not be tried: CUDA out of memory." in report.notes


def test_each_heat_is_built_once_though_a_contest_changes_the_graph(others_win, monkeypatch):
    monkeypatch.setenv("ONNXTRT_CACHE", "off")
    monkeypatch.setattr(converting, "for_speed", lambda task, plain, timed: tuning.for_speed(task, plain, True))
    monkeypatch.setattr(tuning, "seconds_of", lambda job, segments: [2.0, 1.0])
    built, build = [], Builder._build
    monkeypatch.setattr(Builder, "_build", lambda self, net, *more: built.append(net) or build(self, net, *more))
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, 16, 3, groups=4), nn.Conv2d(16, 4, 1)).eval()
    report = onnxtrt.convert(model, torch.randn(1, 3, 64, 64), precision="fp16").report
    assert any("pack_strided_stem went" in note for note in report.notes) and report.kernels
    alone = [net for net in built if all(name.endswith("~rows") for name in (*net.input_names, *net.output_names))]
    assert len(alone) == 1


def test_without_fallback_tensorrt_computes_everything(others_win):
    fast = converted(fallback=False)[2]
    assert not fast.report.kernels and len(fast._runners[0].part.segments) == 1


@pytest.mark.parametrize(
    "signature, nodes",
    [
        ("float[1,2,4,8] q, float[1,2,8,4] k, float[1,2,4,8] v", "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)"),
        (
            "float16[1,2,4,8] q, float16[1,2,8,4] k, float16[1,2,4,8] v",
            "s = MatMul(q, k) p = Softmax<axis=2>(s) y = MatMul(p, v)",
        ),
        (
            "float16[1,2,4,8] q, float16[1,2,8,4] k, float16[1,2,4,8] v, float16[4,4] mask",
            "s = MatMul(q, k) t = Add(s, mask) p = Softmax(t) y = MatMul(p, v)",
        ),
        ("float16[1,4,8,8] x", "y = Conv<group=2, pads=[0,0,1,1]>(x, w)"),
        ("float16[n,4,8,8] x", "y = Conv<group=2>(x, w)"),
        ("float16[1,4,8,8] x, float16[4] a, float16[4] b", "y = InstanceNormalization(x, a, b)"),
    ],
    ids=["fp32", "another axis", "masked", "uneven pads", "dynamic", "scales that vary"],
)
def test_layers_that_no_kernel_computes_are_left(signature, nodes):
    constants = {"w": normal(4, 2, 3, 3).astype("float16")} if "w)" in nodes else {}
    assert not find_layers(network(f"({signature}) => (y) {{ {nodes} }}", **constants))


@pytest.mark.gpu
def test_the_gpu_decides(monkeypatch):
    model, x = Blocks(width=128, window=7).eval().cuda(), torch.randn(8, 3, 40, 40, device="cuda")
    monkeypatch.setattr(true_fp32, "LEAST_BYTES", 0)
    fast = onnxtrt.convert(model, x, precision="fp16")
    assert fast.report.seconds["kernels"] and all(k.microseconds < k.tensorrt_microseconds for k in fast.report.kernels)
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=3e-3)
