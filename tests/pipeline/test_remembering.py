"""A second conversion takes the first one's decisions from the cache, and checks them once."""

import dataclasses
import threading
import time

import numpy as np
import pytest
import torch

import onnxtrt
from onnxtrt.core.deadline import Deadline
from onnxtrt.pipeline import original, remembering
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.remembering import PartCache
from onnxtrt.runtime.executor import Executor
from onnxtrt.validate import Validator
from tests.graphs import normal, proto

# In half precision, adding 300 and taking it away again loses `x`, which only a search finds out.
SENSITIVE = "(float[8,16] x) => (float[8,16] y) { a = Add(x, k) b = Relu(a) c = Sub(b, k) y = MatMul(c, w) }"


@pytest.fixture
def checks(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXTRT_CACHE", str(tmp_path))
    made, check = [], Validator.check
    monkeypatch.setattr(
        Validator, "check", lambda self, stage, *a, **k: made.append(stage) or check(self, stage, *a, **k)
    )
    return made


def convert(x=None, **options):
    model = proto(SENSITIVE, w=normal(16, 16) / 4, k=np.float32(300))
    return onnxtrt.convert(model, normal(8, 16) if x is None else x, precision="fp16", tolerance=5e-3, **options).report


def test_a_search_is_not_made_again_and_the_report_is_the_same(checks):
    first = convert()
    assert len(checks) > 3
    checks.clear()
    second = convert()
    assert not checks and second.environment["builds"] == "0"
    assert [stage.name for stage in second.stages] == [stage.name for stage in first.stages]
    assert [stage.name for stage in second.stages if stage.checked and "cache" not in stage.note] == ["call"]
    for key in ("precision", "segments", "rewrites", "divergences", "notes"):
        assert second.to_dict()[key] == first.to_dict()[key]


def test_a_remembered_part_that_is_wrong_is_converted_anew(checks, monkeypatch):
    other = onnxtrt.convert(proto("(float[8,16] x) => (float[8,16] y) { y = Neg(x) }"))._runners[0].part
    remember = PartCache.remember
    with monkeypatch.context() as patch:
        patch.setattr(
            PartCache,
            "remember",
            lambda self, built, r: remember(self, dataclasses.replace(built, segments=other.segments), r),
        )
        convert()
    checks.clear()
    assert convert().passed and checks
    checks.clear()
    assert convert().passed and not checks


def test_a_part_whose_plan_has_left_the_cache_is_built_again(checks, tmp_path):
    convert()
    for entry in tmp_path.iterdir():
        if b'{"types"' in entry.read_bytes():
            entry.unlink()
    again = convert()
    assert again.passed and again.environment["builds"] != "0"


@pytest.fixture
def loads(checks, monkeypatch):
    """For each part that was found in the cache, whether a thread had loaded it ahead."""
    ahead, load = [], remembering._load

    def watched(*arguments):
        if entry := load(*arguments):
            ahead.append(threading.current_thread() is not threading.main_thread())
        return entry

    monkeypatch.setattr(remembering, "_load", watched)
    return ahead


def test_the_engines_load_while_the_model_is_traced(loads):
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    onnxtrt.convert(model, x)
    fast = onnxtrt.convert(model, x)
    assert loads == [True] and fast.report.environment["builds"] == "0"
    torch.testing.assert_close(fast(x), model(x), atol=2e-3, rtol=0)


def test_engines_that_were_loaded_ahead_do_not_serve_code_that_differs_beyond_the_trials(loads):
    x = torch.randn(2, 4)
    onnxtrt.convert(torch.nn.Hardtanh(-100, 100), x)
    fast = onnxtrt.convert(torch.nn.Hardtanh(-200, 200), x)
    assert loads == [True] and fast(torch.full((2, 4), 150.0)).eq(150).all()


def test_no_engine_runs_while_a_thread_still_reads_the_weights(monkeypatch):
    events, fingerprint, call = [], original.fingerprint, Executor.__call__
    monkeypatch.setattr(original, "fingerprint", lambda *a: time.sleep(3) or events.append("read") or fingerprint(*a))
    monkeypatch.setattr(Executor, "__call__", lambda *a: events.append("ran") or call(*a))
    onnxtrt.convert(torch.nn.Linear(4, 3), torch.randn(2, 4))
    assert events[:2] == ["read", "ran"]


def test_other_data_gets_decisions_of_its_own(checks):
    convert()
    checks.clear()
    convert(normal(8, 16, seed=1))
    assert len(checks) > 3


def test_nodes_that_were_rewritten_or_left_outside_are_so_again(checks):
    model = proto("(float[6] x) => (float[n] y, float[6] z) { a = Relu(x) y = Unique(a) z = CumProd(x, k) }", 26, k=0)
    first, second = (onnxtrt.convert(model, normal(6)).report.to_dict() for _ in range(2))
    assert "when rejected" in [rewrite["kind"] for rewrite in first["rewrites"]]
    assert (second["segments"], second["rewrites"]) == (first["segments"], first["rewrites"])


def test_a_search_that_runs_out_of_time_ends_with_a_checked_result(checks, monkeypatch):
    monkeypatch.setattr(Job, "deadline", lambda self, least: Deadline(-1))
    report = convert()
    assert report.passed and report.precision[0].matrix_share == 0
    assert any("search for precisions stopped" in note for note in report.notes)
