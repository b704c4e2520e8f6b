import pytest
import torch
from torch import nn

from onnxtrt.capture.hosting import writes
from onnxtrt.capture.hosting.writes import Contents

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.neg_(),
        lambda weight: weight.detach()[1].data.zero_(),
        lambda weight: weight.data.copy_(weight.flip(0)),
        lambda weight: setattr(weight, "data", weight.data.T),
        lambda weight: torch._foreach_mul_([weight.data], 0.5),
    ],
)
def test_every_watcher_sees_a_write(change, dtype, device):
    weight = nn.Parameter(torch.randn(4, 4, dtype=dtype, device=device))
    watchers = Contents([weight]), Contents([weight])
    before = watchers[0].digest()
    change(weight)
    assert watchers[0].digest() == watchers[1].digest() != before


def test_a_write_through_an_earlier_numpy_view_is_seen():
    weight = torch.ones(3)
    view, watcher = weight.numpy(), Contents([weight])
    before = watcher.digest()
    view[1] = 2
    assert watcher.digest() != before


@pytest.mark.parametrize("device", DEVICES)
def test_values_are_not_read_or_moved_while_nothing_writes(device, monkeypatch):
    layer = nn.Linear(4, 4, device=device)
    address = layer.weight.data_ptr()
    watcher = Contents(layer.parameters())
    before = watcher.digest()
    monkeypatch.setattr(writes, "_checksum", lambda tensor: pytest.fail("the values were read"))
    layer(torch.randn(2, 4, device=device))
    assert watcher.digest() is before
    assert layer.weight.data_ptr() == address
