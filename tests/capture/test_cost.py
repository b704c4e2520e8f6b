"""A PyTorch model whose largest shapes do not fit the machine."""

import warnings

import pytest
import torch

import onnxtrt
from onnxtrt.capture import capture
from tests.capture.support import module
from tests.pipeline.test_wide_ranges import SHAPES, TOP, X, assert_capped, largest_inputs, small_machine  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*there is no GPU")


@torch.library.custom_op("cost_tests::pairs", mutates_args=())
def pairs(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, -x[1:]])


pairs.register_fake(lambda x: x.new_empty(2 * x.shape[0] - 1, 8))


def test_an_engine_behind_a_pytorch_operator_takes_the_top_of_the_range():
    net = module(lambda self, x: self.b(pairs(self.a(x))), a=torch.nn.Linear(8, 8), b=torch.nn.Linear(8, 8))
    converted = onnxtrt.convert(net, X, shapes=SHAPES)
    assert_capped(converted)
    assert largest_inputs(converted) == [[(5000, 8)], [(4 * 9999, 8)]]  # with room for a size that the data sets
    torch.testing.assert_close(converted(TOP), net(TOP).detach(), rtol=0, atol=1e-2)


def test_the_parts_of_a_model_that_stays_in_python_take_the_top_of_the_range():
    def forward(self, x):
        y = self.linear(x.repeat(3, 1))
        return -y if y.detach().cpu().numpy().sum() > 0 else y

    converted = onnxtrt.convert(module(forward, linear=torch.nn.Linear(8, 8)), X, shapes=SHAPES)
    assert "Not checked on the largest shapes" in str(converted.report)
    assert largest_inputs(converted) == [[(15_000, 8)]]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs in PyTorch")
        converted(TOP)


def test_attention_counts_with_the_scores_that_pytorch_never_holds():
    net = module(lambda self, x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    found = capture(net, torch.ones(1, 2, 4, 2).cumsum(2), shapes={"x": ((1, 2, 1, 2), (1, 2, 4, 2), (1, 2, 300, 2))})
    assert 20 < max(trial.feed["x"].shape[2] for trial in found.graphs[0].trials) < 80


def test_a_guard_is_not_tried_at_sizes_that_do_not_fit():
    def forward(self, x):
        assert type(x) is not torch.Tensor or len(x) < 2000
        return x * 2 if x.shape[0] > 10 else 2 * x

    (graph,) = capture(module(forward), X, shapes=SHAPES).graphs
    assert not graph.signature.conditions and graph.signature.inputs[0].high == (5000, 8)
