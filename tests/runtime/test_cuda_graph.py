"""Recording CUDA graphs, and timing by the GPU's clock."""

import time

import pytest
import torch

from onnxtrt.runtime.stopwatch import least_seconds

pytestmark = pytest.mark.gpu


def recorder(uses_cublas=False):
    from onnxtrt.runtime.cuda_graph import Recorder

    return Recorder(torch.device("cuda", 0), uses_cublas)


@pytest.mark.parametrize(
    "bits, offset, count, memsets_left",
    [(8, 4, 4, 0), (8, 0, 5000, 0), (16, 8, 6, 0), (32, 4, 257, 0), (8, 1, 8, 1), (8, 0, 7, 1), (32, 0, 1 << 19, 1)],
)
def test_a_memset_writes_the_same_bytes_in_the_same_order_as_a_kernel(bits, offset, count, memsets_left):
    from cuda.bindings import driver

    memory, value = torch.zeros(3 << 20, dtype=torch.uint8, device="cuda"), 0x0A0B0C0D % (1 << bits)

    def enqueue(stream):
        memory.fill_(100)
        getattr(driver, f"cuMemsetD{bits}Async")(memory.data_ptr() + offset, value, count, stream)
        memory.add_(1)

    enqueue(0)
    want, graph = memory.clone(), recorder().capture(enqueue)
    memory.zero_()
    graph.launch(0)
    assert torch.equal(memory, want)
    kinds = [driver.cuGraphNodeGetType(node)[1].name for node in driver.cuGraphGetNodes(graph._graph, 3)[1]]
    assert kinds.count("CU_GRAPH_NODE_TYPE_MEMSET") == memsets_left


def test_a_graphs_cublas_workspace_outlives_pytorchs_hold_on_it():
    x, weight = torch.randn(2, 512, 512, device="cuda").half()
    want, results = torch.addmm(x[0], x, weight), []
    owner = recorder(uses_cublas=True)
    graph = owner.capture(lambda stream: results.append(torch.addmm(x[0], x, weight)))
    pools = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot() if segment["total_size"] > 4 << 20}
    assert tuple(owner._pool) not in pools
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
    torch.cuda.empty_cache()
    graph.launch(0)
    assert torch.equal(results[0], want)


def test_timing_again_takes_no_more_memory():
    x = torch.ones(64, 64, device="cuda")
    x @ x
    held = []
    for _ in range(4):
        least_seconds([lambda: x @ x])
        held.append(torch.cuda.memory_allocated())
    assert len(set(held)) == 1


def test_the_hosts_time_does_not_count():
    small, large = torch.ones(8, device="cuda"), torch.ones(1 << 26, device="cuda")

    def slow_to_launch():
        time.sleep(0.02)
        small.neg_()

    slow_to_launch()
    brief, long = least_seconds([slow_to_launch, large.neg_], repeats=2)
    assert 0 < brief < long < 0.02


def test_the_hosts_clock_times_what_cannot_be_captured():
    x = torch.ones(8, device="cuda")
    (seconds,) = least_seconds([lambda: time.sleep(0.002) or x.sum().item()])
    assert seconds >= 0.002
