import pytest
import torch

from onnxtrt import samples
from onnxtrt.capture import capture
from onnxtrt.core.program import Trial
from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.onnx_source import open_onnx
from onnxtrt.samples.choosing import Chooser
from tests.capture.support import module
from tests.graphs import normal, proto

X = torch.from_numpy(normal(2, 4))
SHAPES = {"x": ((1, 1), (2, 4), (64, 64))}


class Greedy(torch.nn.Module):
    """Runs out of memory in eager PyTorch on more than 1,000 values."""

    def forward(self, x):
        if type(x) is torch.Tensor and x.numel() > 1000:
            torch.empty(2**60, dtype=torch.uint8)
        return x * 2


@pytest.mark.parametrize("stays_in_python", [False, True])
def test_a_lack_of_memory_is_reported_and_the_smaller_trial_does_not_pass_for_the_largest(stays_in_python):
    def forward(self, x):
        y = self.act(self.greedy(x))
        return -y if stays_in_python and y.detach().cpu().numpy().sum() > 0 else y

    found = capture(module(forward, greedy=Greedy(), act=torch.nn.PReLU()), X, shapes=SHAPES)
    assert (found.host is not None) == stays_in_python
    assert (
        "Not checked on the largest shapes: there is not enough memory. The trial 'shapes 64x4' takes its place."
    ) in found.graphs[0].notes
    if not stays_in_python:
        assert "largest shapes" not in [trial.label for trial in found.graphs[0].trials]


def test_an_input_that_is_too_large_to_make_is_reported():
    signature = Signature((TensorSpec("x", "float32", (1,), (2,), (2**55,), ("n",)),))
    chooser = Chooser(Trial)
    for variation in samples.variations(signature, {"x": normal(2)}):
        chooser.add(variation)
    assert chooser.notes == ["Not checked on the largest shapes: there is not enough memory."]


def test_values_closer_to_the_sample_are_noted():
    sample = torch.tensor([0.9, 0.3, 0.8, 0.1, 0.6, 0.2]).repeat(9)
    net = module(lambda self, x: (x[::2] - x[1::2]).sqrt())
    (note,) = capture(net, sample).graphs[0].notes
    assert note.startswith("Values closer to the sample's") and "second input" in note


def test_an_end_of_the_range_that_gives_only_nans_is_called_weak():
    model = proto("(float[n] x) => (y) { m = ReduceMean(x)  d = Sub(x, m)  y = Div(d, d) }")
    (note,) = open_onnx(model, normal(4), {"x": ((1,), (4,), (4,))}).notes
    assert note.startswith("The check on the smallest shapes is weak")
