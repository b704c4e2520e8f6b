import dataclasses

import numpy as np
import pytest

from benchmarks import onnx_standard
from benchmarks.onnx_standard import Outcome


def case(name):
    (found,) = onnx_standard.collect(f"^test_{name}$")
    return found


def test_the_command_counts_each_outcome(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # so that what the command sets is put back
    names = "add|reshape_negative_dim|unique_sorted_with_axis|bernoulli_seed"
    assert onnx_standard.main(["--tests", f"^test_({names})$"]) == 0
    printed = capsys.readouterr().out
    assert "fallback test_unique_sorted_with_axis" in printed
    assert "passes 3 of 4 tests" in printed
    assert "2 whole, 1 fallback, 0 refused, 0 wrong, 0 crashed" in printed


@pytest.mark.parametrize(
    "name, inputs", [("reshape_negative_dim", ["data"]), ("add_bcast", ["x", "y"]), ("basic_conv_with_padding", ["x"])]
)
def test_only_parameters_become_constants(name, inputs):
    assert list(case(name).feed) == inputs


def test_a_result_that_differs_from_the_expected_output_is_wrong():
    add = case("add")
    outcome, _ = onnx_standard.convert(dataclasses.replace(add, expected={"sum": 1.05 * add.expected["sum"]}))
    assert outcome is Outcome.WRONG


@pytest.mark.parametrize("got", [np.int64([1, 1001]), np.int32([1, 1000]), np.int64([[1, 1000]])])
def test_integers_shapes_and_types_must_be_equal(got):
    assert onnx_standard.difference({"y": np.int64([1, 1000])}, {"y": got})


def test_a_missed_deadline_counts_as_a_crash():
    worker = onnx_standard.Worker(deadline=0.001)
    assert worker._call(onnx_standard.convert, case("add")) == (Outcome.CRASHED, "no result in 0.001 s")
