"""Convert the ONNX standard's operator tests, and count how they come out.

    python -m benchmarks.onnx_standard [-j PROCESSES] [--tests REGEX] [--deadline SECONDS]

The tests and their expected outputs come from the installed `onnx` package. A test counts if its inputs and outputs
are tensors of numbers and ONNX Runtime passes it on the CPU. Without a GPU, the engines are built but not run.
The exit status is 1 if a result is wrong, or if a conversion crashes or hangs.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import multiprocessing
import os
import queue
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import onnxtrt

_TOLERANCE = 1e-2  # of an output's largest magnitude; the tests' own 1e-3 is too tight for TensorRT's TF32 products
_NEWEST_IR = 13  # that ONNX Runtime 1.30 reads
_STARTUP_SECONDS = 300
_WEIGHTS = {"W", "w", "R", "P", "slope"}
_RECURRENT = {"RNN", "GRU", "LSTM"}
_BINARY_OPERANDS = (["A", "B"], ["X", "Y"])


class Outcome(enum.StrEnum):
    WHOLE = "whole"  # right, in one engine
    FALLBACK = "fallback"  # right, with a node outside TensorRT
    REFUSED = "refused"  # onnxtrt raised one of its own errors
    WRONG = "wrong"
    CRASHED = "crashed"  # any other exception, a dead process or a missed deadline
    SKIPPED = "skipped"  # ONNX Runtime does not pass the test


Result = tuple[Outcome, str]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]


def collect(pattern: str) -> Iterator[Case]:
    """The tests whose name matches. An "expanded" test repeats another with its operator written out."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)  # type: ignore[arg-type,unused-ignore]
    for test in tests:
        if "_expanded" in test.name or not re.search(pattern, test.name) or not test.model or not test.data_sets:
            continue
        model, (inputs, outputs) = onnx.ModelProto.FromString(test.model.SerializeToString()), test.data_sets[0]
        if not all(map(_is_numeric_tensor, [*model.graph.input, *model.graph.output])):
            continue
        model.ir_version = min(max(model.ir_version, 4), _NEWEST_IR)  # before 4, initializers had to be inputs
        feed = _by_name(model.graph.input, inputs)
        for name in _parameters(model, feed):
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
            model.graph.input.remove(next(value for value in model.graph.input if value.name == name))
        yield Case(test.name, model, feed, _by_name(model.graph.output, outputs))


def _is_numeric_tensor(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type not in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)


def _by_name(declared: Sequence[onnx.ValueInfoProto], values: Sequence[Any]) -> dict[str, np.ndarray]:
    arrays = (numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values)
    return {value.name: array for value, array in zip(declared, arrays, strict=True)}


def _parameters(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> list[str]:
    """The inputs that a real model holds as constants: weights, and scalars and vectors such as axes, pads and scales.

    A node's first operand is always data, and so are all operands of a binary or variadic operator.
    """
    node = model.graph.node[0]
    version = next(entry.version for entry in model.opset_import if entry.domain == node.domain)
    formals = onnx.defs.get_schema(node.op_type, version, node.domain).inputs
    if [formal.name for formal in formals] in _BINARY_OPERANDS:
        return []
    weights = _WEIGHTS | {"B"} if node.op_type in _RECURRENT else _WEIGHTS
    chosen = {
        name
        for name, formal in zip(node.input[1:], formals[1:], strict=False)
        if name in feed
        and formal.option != onnx.defs.OpSchema.FormalParameterOption.Variadic
        and (formal.name in weights or feed[name].ndim <= 1)
    }
    return [name for name in feed if name in chosen]


def difference(expected: dict[str, np.ndarray], results: dict[str, np.ndarray]) -> str:
    """How the results differ from the expected outputs, or "" if they are right."""
    for name, want in expected.items():
        got = results[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
        if want.dtype.kind in "biu":
            right = got == want
        else:
            got, want = got.astype(np.float64), want.astype(np.float64)
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            right = np.isclose(got, want, rtol=0, atol=_TOLERANCE * scale + 1e-7, equal_nan=True)
        if not right.all():
            return f"{np.count_nonzero(~right)} of the {want.size} values of {name} differ"
    return ""


def onnxruntime_passes(case: Case) -> bool:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options, ["CPUExecutionProvider"])
        results = session.run(list(case.expected), case.feed)
    except Exception:  # its exceptions have no other common base
        return False
    return not difference(case.expected, dict(zip(case.expected, results, strict=True)))


def convert(case: Case) -> Result:
    try:
        converted = onnxtrt.convert(case.model, case.feed)
        results = converted(**case.feed)
    except onnxtrt.OnnxTrtError as error:
        return Outcome.REFUSED, str(error)
    if found := difference(case.expected, results):
        return Outcome.WRONG, found
    segments = converted.report.segments
    if [segment.backend for segment in segments] == ["tensorrt"]:
        return Outcome.WHOLE, ""
    return Outcome.FALLBACK, "; ".join(node.reason for segment in segments for node in segment.nodes)


class Worker:
    """A process that serves many calls, and is replaced when it dies or misses a deadline."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._process: BaseProcess | None = None

    def judge(self, case: Case) -> Result:
        if self._call(onnxruntime_passes, case) is not True:
            return Outcome.SKIPPED, ""
        return self._call(convert, case)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def _call(self, function: Callable[[Case], Any], case: Case) -> Any:
        if self._process is None:
            self._start()
        try:
            self._pipe.send((function, case))
            if self._pipe.poll(self._deadline):
                return self._pipe.recv()
            cause = f"no result in {self._deadline:g} s"
        except (EOFError, ConnectionError):
            cause = "the process died"
        self.stop()
        return Outcome.CRASHED, cause

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        if not self._pipe.poll(_STARTUP_SECONDS):
            raise TimeoutError(f"a worker process did not start in {_STARTUP_SECONDS} s")
        self._pipe.recv()


def _serve(pipe: Connection) -> None:
    import onnxtrt.pipeline  # noqa: F401 (it takes seconds, which must not count against a test's deadline)

    warnings.simplefilter("ignore")
    pipe.send("ready")
    while True:
        function, case = pipe.recv()
        try:
            pipe.send(function(case))
        except Exception as error:
            pipe.send((Outcome.CRASHED, repr(error)))


def run(cases: Sequence[Case], processes: int, deadline: float) -> Iterator[Result]:
    """The result of each case, in order."""
    workers, idle = [Worker(deadline) for _ in range(processes)], queue.SimpleQueue[Worker]()
    for worker in workers:
        idle.put(worker)

    def judge(case: Case) -> Result:
        worker = idle.get()
        try:
            return worker.judge(case)
        finally:
            idle.put(worker)

    try:
        with ThreadPoolExecutor(processes) as threads:
            yield from threads.map(judge, cases)
    finally:
        for worker in workers:
            worker.stop()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-j", type=int, default=1, dest="processes", help="the number of worker processes")
    parser.add_argument("--tests", default="", metavar="REGEX", help="only the tests whose name matches")
    parser.add_argument("--deadline", type=float, default=60, metavar="SECONDS", help="the time for one test")
    options = parser.parse_args(argv)
    if not (cases := list(collect(options.tests))):
        parser.error("no test matches")
    os.environ |= {"ONNXTRT_CACHE": "off", "OMP_NUM_THREADS": "1"}
    if options.processes > 1:  # convolutions can go wrong on a shared GPU; see docs/hardware.md
        os.environ.setdefault("CUDA_LAUNCH_BLOCKING", "1")

    counts = collections.Counter[Outcome]()
    for case, (outcome, detail) in zip(cases, run(cases, options.processes, options.deadline), strict=True):
        counts[outcome] += 1
        if outcome not in (Outcome.WHOLE, Outcome.SKIPPED):
            print(f"{outcome:8} {case.name}: {' '.join(detail.split())[:200]}", flush=True)
    tally = ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome if outcome is not Outcome.SKIPPED)
    passed = len(cases) - counts[Outcome.SKIPPED]
    print(f"ONNX Runtime passes {passed} of {len(cases)} tests from onnx {onnx.__version__}. Of those: {tally}.")
    return 1 if counts[Outcome.WRONG] or counts[Outcome.CRASHED] else 0


if __name__ == "__main__":
    sys.exit(main())
