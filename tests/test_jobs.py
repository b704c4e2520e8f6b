import pytest
import torch

from benchmarks import jobs
from models.jobs import JOBS, graph_network


def test_every_job_is_benchmarked():
    assert jobs.STATIC_SHARDS.keys() == JOBS.keys()


def test_the_graph_network_s_calls_span_its_range_and_use_their_edges():
    job = graph_network()
    low, _, high = job.shapes["x"]
    assert (min(x.shape for x, _ in job.calls), max(x.shape for x, _ in job.calls)) == (low, high)
    x, edges = job.calls[1]
    with torch.no_grad():
        assert not torch.allclose(job.model(x, edges), job.model(x, edges.flip(0)))


def test_shards_are_weighted_by_their_calls_and_one_failure_fails_all():
    first = {"calls": 1, "mean_ms": 4.0, "worst_ms": 5.0, "error": 0.1, "gpu_mb": 10, "prepare_s": 1}
    merged = jobs.merge([first, first | {"calls": 3, "mean_ms": 2.0, "worst_ms": 3.0}])
    assert (merged["mean_ms"], merged["worst_ms"], merged["gpu_mb"]) == (pytest.approx(2.5), 5.0, 20)
    failed = jobs.merge([first, {"failure": "not done in time"}])
    table = jobs.render(
        {"job": {jobs.OURS: first | {"static_calls_ms": 4.0}, jobs.STATIC: merged, jobs.EAGER: failed}}
    ).splitlines()
    assert table[3].endswith("| 0.62 |") and table[4].endswith("| not done in time |")
