import argparse
import copy
import io
import time
import types

import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.runtime.part import PartRunner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")


class Denoiser(nn.Module):
    """Python decides how often its block runs."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    def forward(self, x, step):
        for _ in range(int(step) % 2 + 1):
            x = self.block(x)
        return x


class Pipeline:
    """It is no module, has state of its own, draws random numbers, and calls one module's `forward` directly."""

    def __init__(self):
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 8)).eval().to(DEVICE)
        self.stages, self.history = {"denoiser": Denoiser().eval().to(DEVICE)}, []

    def __call__(self, texts):
        self.history.append(texts)
        width = max(map(len, texts))
        x = self.encoder.forward(torch.tensor([list(text.ljust(width).encode()) for text in texts], device=DEVICE))
        x = x.mean(1) + torch.randn(len(texts), 8, device=DEVICE)
        for step in torch.arange(3):
            x = self.stages["denoiser"](x, step)
        return [
            {"text": text, "score": row.sum().item(), "row": row.cpu().numpy()}
            for text, row in zip(texts, x, strict=True)
        ]


def job(pipeline):
    return {"found": pipeline(["one", "three", "two"]), "seconds": time.perf_counter_ns()}


def assert_same(first, second, texts=("a much longer text", "b")):
    scores = []
    for pipeline in (first, second):
        torch.manual_seed(1)
        with torch.no_grad():
            scores.append([item["score"] for item in pipeline(texts)])
    assert scores[0] == pytest.approx(scores[1], abs=2e-2)


@pytest.fixture(scope="module")
def accelerated():
    subject = Pipeline()
    return subject, onnxtrt.accelerate(subject, job, precision="fp16")


@pytest.fixture
def loaded(accelerated):
    accelerated[1].onnxtrt.save(file := io.BytesIO())
    return onnxtrt.load(file, into=Pipeline())


def test_the_largest_modules_are_converted_and_the_subject_is_left_alone(accelerated):
    subject, fast = accelerated
    assert type(fast) is Pipeline and subject.history == fast.history == [] and not hasattr(subject, "onnxtrt")
    assert fast.encoder[1].weight.data_ptr() == subject.encoder[1].weight.data_ptr()
    assert_same(fast, Pipeline())
    assert fast.onnxtrt.calls() == {"tensorrt": 5, "torch": 0}
    report = fast.onnxtrt.report
    assert [segment.part for segment in report.segments] == ["", "encoder", "stages.denoiser.block"]
    assert report.passed and any("'stages.denoiser' stays in Python" in note for note in report.notes)
    (stage,) = (stage for stage in report.stages if stage.name == "host")
    assert {"result.found.*.score", "result.found.2.row", "result.found.*.text"} <= {x.output for x in stage.outputs}
    assert any("'result.seconds' cannot be compared" in note for note in report.notes)


def test_other_calls_are_right_counted_and_warned_of_once(loaded):
    with pytest.warns(RuntimeWarning, match="runs in PyTorch") as warned:
        for _ in range(2):
            assert_same(loaded, Pipeline(), ["x" * 129])
    assert sum("'encoder' runs in PyTorch" in str(each.message) for each in warned) == 1
    assert loaded.onnxtrt.calls() == {"tensorrt": 8, "torch": 2}


def test_gradients_and_changed_weights_go_to_pytorch(loaded):
    x = torch.ones(2, 8, device=DEVICE, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="gradients"):
        loaded.stages["denoiser"](x, 0).sum().backward()
    assert x.grad.any()
    other = Pipeline()
    for each in (loaded, other):
        each.encoder[1].bias.data.add_(1)
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert_same(loaded, other)


def test_a_file_needs_the_same_subject_and_a_stand_in_is_not_copied(accelerated):
    accelerated[1].onnxtrt.save(file := io.BytesIO())
    other = Pipeline()
    other.stages["denoiser"].block[0].bias.data.zero_()
    for into, words in [(None, "into="), (other, "stages.denoiser.block.0.bias"), (accelerated[1], "already")]:
        with pytest.raises(onnxtrt.InputError, match=words):
            onnxtrt.load(file, into=into)
    with pytest.raises(onnxtrt.InputError, match="copied"):
        copy.deepcopy(accelerated[1].encoder)


def test_new_weights_for_one_module():
    subject, other = Pipeline(), Pipeline()
    fast = onnxtrt.accelerate(subject, job)
    other.encoder[1].weight.data.neg_()
    fast.onnxtrt.update_weights(other.encoder.state_dict(prefix="encoder."))
    assert_same(fast, other)
    assert_same(subject, Pipeline())
    fast.onnxtrt.save(file := io.BytesIO())
    assert_same(onnxtrt.load(file, into=other), other)


def test_a_job_whose_result_is_wrong_fails_although_each_part_passes(monkeypatch):
    call, x = PartRunner.__call__, torch.randn(2, 4, device=DEVICE)
    monkeypatch.setattr(PartRunner, "__call__", lambda *args: call(*args).flip(1))
    with pytest.raises(onnxtrt.AccuracyError, match="as a whole"):
        onnxtrt.accelerate(nn.Linear(4, 4).eval().to(DEVICE), lambda model: model(x).tolist())


def test_sizes_reach_from_the_least_that_works_to_the_largest_rounded_up():
    model = nn.Sequential(nn.Conv1d(3, 2, 3), nn.ReLU()).eval().to(DEVICE)
    fast = onnxtrt.accelerate(model, lambda model: [model(torch.randn(3, 3, n, device=DEVICE)) for n in (9, 20)])
    assert any("[1..4, 3, 4..32]" in note for note in fast.onnxtrt.report.notes)


def test_only_what_a_call_reads_matters():
    class Tagger(nn.Linear):
        def forward(self, x, ignored=None):
            return super().forward(x) * self.settings.gain

    model, x = Tagger(4, 4).eval().to(DEVICE), torch.randn(1, 4, device=DEVICE)
    model.settings, model.tokenizer = types.SimpleNamespace(gain=2), argparse.Namespace(warned=[])
    fast = onnxtrt.accelerate(model, lambda model: [model(x), model(x, ignored=x[0])])
    assert len(fast.onnxtrt.report.segments) == 2
    fast.tokenizer.warned.append("too long")
    assert torch.equal(fast(x), fast(x, ignored=x[0])) and fast.onnxtrt.calls() == {"tensorrt": 2, "torch": 0}
    fast.settings.gain = 0
    with pytest.warns(RuntimeWarning, match="have changed"):
        assert not fast(x).any()


def test_a_module_that_is_told_its_sizes_stays_in_python():
    class Cropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x, size):
            return self.layer(x)[: size[0] - 1]

    def crop(model, rows):
        return model(torch.ones(rows, 4, device=DEVICE), (rows, 4))

    fast = onnxtrt.accelerate(Cropping().eval().to(DEVICE), lambda model: [crop(model, 2), crop(model, 5)])
    assert len(crop(fast, 7)) == 6 and fast.onnxtrt.calls() == {"tensorrt": 1, "torch": 0}


@pytest.mark.parametrize(
    ("subject", "run", "words"),
    [
        (nn.Linear(2, 2), torch.ones(2), "must be a function"),
        (nn.Linear(2, 2), lambda model: torch.ones(2), "called no module"),
        ("model.onnx", print, "no module in its attributes"),
        (nn.Sequential(nn.Linear(9, 9), nn.Dropout()), lambda model: model(torch.ones(9)), "training mode"),
    ],
)
def test_bad_input(subject, run, words):
    with pytest.raises(onnxtrt.InputError, match=words):
        onnxtrt.accelerate(subject, run)
