"""Large models are run, measured and checked on the GPU, and operators that exist only there convert."""

import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt import surgery
from onnxtrt.capture.eager.gpu import OnGpu
from onnxtrt.core import true_fp32
from tests.capture.support import module

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(true_fp32, "LEAST_BYTES", 0)
    torch.manual_seed(0)


def agrees(model, x, **options):
    fast = onnxtrt.convert(model, x, **options)
    torch.testing.assert_close(fast(x), model(x), atol=2e-2, rtol=2e-2)
    return fast.report


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_reference_runs_on_the_gpu_in_true_fp32_whatever_the_user_has_set(device, monkeypatch):
    seen, dispatch = [], OnGpu.__torch_dispatch__
    monkeypatch.setattr(OnGpu, "__torch_dispatch__", lambda *a, **k: seen.append(1) or dispatch(*a, **k))
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 36, 256)).eval().to(device)
    torch.set_float32_matmul_precision("high")
    try:
        report = agrees(model, torch.randn(32, 64, 8, 8, device=device), precision="fp16")
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    export, _, engine, _ = report.stages
    assert seen and "cuda" in export.candidate and export.outputs[0].error < 2e-5
    assert "ONNX Runtime on the sample" in engine.reference


def test_tensors_that_the_model_makes_on_the_cpu_and_tables_that_trials_overrun():
    def forward(self, ids):
        rows = self.table(ids + 90) + torch.arange(16.0)
        rows[:, torch.tensor([0])] = torch.ones(16)
        return rows

    agrees(
        module(forward, table=nn.Embedding(100, 16)),
        torch.tensor([[1, 9, 4]]),
        shapes={"ids": ((1, 1), (1, 3), (4, 64))},
    )
    torch.cuda.synchronize()


@pytest.mark.parametrize("bad", [-1, 100])
def test_a_table_is_looked_up_on_the_gpu_unless_an_id_is_outside_it(bad):
    table = torch.randn(100, 16, device="cuda")
    with OnGpu(table.device):
        rows = nn.functional.embedding(torch.tensor([0, 99]), table)
        with pytest.raises(IndexError):
            nn.functional.embedding(torch.tensor([0, bad], device="cuda"), table)
    assert torch.equal(rows, table[[0, 99]])


def test_a_model_with_state_is_run_on_the_cpu():
    def forward(self, x):
        self.total = self.total + x
        return self.total * 2

    fast = onnxtrt.convert(module(forward, total=torch.zeros(3)), torch.ones(3))
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 6]


def test_a_wrong_rewrite_is_still_caught(monkeypatch):
    monkeypatch.setattr(surgery, "_user_passes", [])
    onnxtrt.register_pass("Sin")(lambda node, op: op.Cos(node.inputs[0]))
    with pytest.raises(onnxtrt.AccuracyError, match="surgery check failed"):
        onnxtrt.convert(module(lambda self, x: x.sin()), torch.randn(8, 8), precision="fp16")


def test_a_contested_rewrite_is_timed_on_its_own_layers():
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3)).eval()
    report = agrees(model, torch.randn(8, 3, 224, 224), precision="fp16")
    assert any(note.startswith("Timed on the GPU") for note in report.notes)


@pytest.mark.parametrize("has_fake", [True, False])
def test_an_operator_with_only_a_cuda_kernel(has_fake):
    @torch.library.custom_op(f"only_cuda::triple{has_fake}", mutates_args=(), device_types="cuda")
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    if has_fake:
        triple.register_fake(torch.empty_like)
    model = module(lambda self, x: triple(self.layer(x)).relu(), layer=nn.Linear(8, 8)).cuda()
    report = agrees(model, torch.randn(4, 8).cuda(), shapes={"x": ((1, 8), (4, 8), (9, 8))})
    assert "torch" in [segment.backend for segment in report.segments]


def test_a_function_that_insists_on_cuda_tensors():
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert x.is_cuda
            return x * 3

    model = module(lambda self, x: Triple.apply(self.layer(x)).relu(), layer=nn.Linear(8, 8)).cuda()
    assert "torch" in [segment.backend for segment in agrees(model, torch.randn(4, 8).cuda()).segments]
