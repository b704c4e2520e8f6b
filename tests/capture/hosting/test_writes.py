import ctypes

import pytest
import torch
from torch import nn

from onnxtrt.capture.hosting import writes
from onnxtrt.capture.hosting.writes import WriteDetector
from onnxtrt.fx.memory import is_copy_on_write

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
    watchers = WriteDetector([weight]), WriteDetector([weight])
    before = watchers[0].digest()
    change(weight)
    assert watchers[0].digest() == watchers[1].digest() != before


def test_a_write_through_an_earlier_numpy_view_is_seen():
    weight = torch.ones(3)
    view, watcher = weight.numpy(), WriteDetector([weight])
    before = watcher.digest()
    view[1] = 2
    assert watcher.digest() != before


@pytest.mark.parametrize("device", DEVICES)
def test_values_are_not_read_or_moved_while_nothing_writes(device, monkeypatch):
    layer = nn.Linear(4, 4, device=device)
    address = layer.weight.data_ptr()
    watcher = WriteDetector(layer.parameters())
    before = watcher.digest()
    monkeypatch.setattr(writes, "_checksum", lambda tensor: pytest.fail("the values were read"))
    layer(torch.randn(2, 4, device=device))
    assert watcher.digest() is before
    assert layer.weight.data_ptr() == address


@pytest.fixture
def sampled(monkeypatch):
    """Treats the CPU as a GPU."""
    monkeypatch.setattr(writes, "_SAMPLED_DEVICES", {"cpu"})


def kernel_for(tensor):
    """Overwrites the tensor as a CUDA foreach kernel does: the mark stays, and no version is counted."""
    address = tensor.data_ptr()
    return lambda values: ctypes.memmove(address, values.data_ptr(), values.nbytes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex128, torch.int8])
@pytest.mark.parametrize("pruned", [False, True])
def test_a_write_that_leaves_the_mark_is_seen(sampled, dtype, pruned):
    weight = torch.zeros(128, 128, dtype=dtype) if pruned else torch.ones(128, 128, dtype=dtype)
    weight[77, 5] = 3
    write, original, doubled = kernel_for(weight), weight.clone(), weight * 2
    watched = [torch.ones(3), weight.T, torch.ones((), dtype=torch.float16)]
    first, second = WriteDetector(watched), WriteDetector(watched)
    before = first.digest()
    write(doubled)
    assert is_copy_on_write(weight)
    assert first.digest() == second.digest() != before
    write(original)
    assert first.digest() == before


def test_a_counted_write_that_leaves_the_mark_is_seen_without_sampling():
    weight = torch.ones(3)
    write, detector = kernel_for(weight), WriteDetector([weight])
    before = detector.digest()
    write(torch.zeros(1))
    torch.autograd.graph.increment_version(weight)
    assert detector.digest() != before


def test_sampling_reads_no_whole_tensor_even_with_nans_or_in_inference_mode(sampled, monkeypatch):
    with torch.inference_mode():
        frozen = torch.ones(500)
    detector = WriteDetector([torch.full((500,), torch.nan), frozen, torch.ones(2, dtype=torch.bool)])
    before = detector.digest()
    monkeypatch.setattr(writes, "_checksum", lambda tensor: pytest.fail("the values were read"))
    assert detector.digest() is before


def test_nothing_is_sampled_while_a_cuda_graph_is_captured(sampled, monkeypatch):
    weight = torch.ones(3)
    write, detector = kernel_for(weight), WriteDetector([weight])
    before = detector.digest()
    write(torch.zeros(3))
    with monkeypatch.context() as patch:
        patch.setattr(writes, "_is_capturing", lambda: True)
        assert detector.digest() is before
    assert detector.digest() != before


@pytest.mark.gpu
def test_a_cuda_graph_can_be_captured_around_the_check():
    weight = torch.ones(3, device="cuda")
    detector, graph = WriteDetector([weight]), torch.cuda.CUDAGraph()
    before = detector.digest()
    with torch.cuda.graph(graph):
        assert detector.digest() is before
        doubled = weight * 2
    graph.replay()
    assert doubled.tolist() == [2, 2, 2]
