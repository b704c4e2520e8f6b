"""Time onnxtrt, eager PyTorch, torch.compile, Torch-TensorRT and the tuned plain route side by side, in fp16.

    python -m benchmarks.compare [--rows REGEX] [--against NAME...] [--apart REGEX] [--deadline SECONDS] [--json FILE]

Each row is prepared in a process of its own, all at once. Then the rows are timed one at a time, with their contenders
taking turns. A row that takes long to prepare gives each rival a process, and those are timed one after the other.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.processes import LATE, Figures, reply, until
from benchmarks.tables import BARE, COMPILE, EAGER, OURS, PLAIN, TORCH_TENSORRT, render

RIVALS = {EAGER: "eager", PLAIN: "tuned_plain", COMPILE: "torch_compile", TORCH_TENSORRT: "torch_tensorrt"}
_TOGETHER = OURS, EAGER  # in any row
_SECONDS_TO_MEASURE = 60
_SECONDS_TO_GIVE_UP = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows whose name matches")
    parser.add_argument("--against", nargs="*", choices=RIVALS, default=list(RIVALS), metavar="NAME")
    parser.add_argument(
        "--apart", default="gpt2|whisper|unet", metavar="REGEX", help="the rows that take long to prepare"
    )
    parser.add_argument("--deadline", type=float, default=1800, metavar="SECONDS", help="for preparing")
    parser.add_argument("--json", metavar="FILE", help="also write the figures, for benchmarks.chart")
    options = parser.parse_args()

    import torch

    from models import BENCHMARKS
    from onnxtrt.core.files import write_bytes

    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if not (names := [name for name in BENCHMARKS if re.search(options.rows, name)]):
        parser.error(f"no row matches; there are {', '.join(BENCHMARKS)}")
    figures: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory() as cache:  # which spares TensorRT alone a second build
        os.environ["ONNXTRT_CACHE"] = cache
        for name, found in _run_rows(names, options):
            row = figures.setdefault(name, {"results": {}})
            row.update(found, results=row["results"] | found["results"])
            if options.json:
                write_bytes(options.json, json.dumps(figures, indent=1).encode())
    print(render(figures))


def _run_rows(names: Sequence[str], options: argparse.Namespace) -> Iterator[tuple[str, Figures]]:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + options.deadline
    threads, everyone = max(2 * (os.cpu_count() or 1) // len(names), 1), [OURS, *options.against]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(threads, 4)))
    apart = [[each for each in everyone if each in _TOGETHER], *([each] for each in everyone if each not in _TOGETHER)]
    entries: list[tuple[str, list[str], Any, Connection]] = []
    try:
        for name in names:
            for contenders in apart if re.search(options.apart, name) else [everyone]:
                pipe, theirs = context.Pipe()
                process = context.Process(target=_row, args=(name, contenders, threads, deadline, theirs))
                process.start()
                theirs.close()
                entries.append((name, contenders, process, pipe))
        latest = deadline + _SECONDS_TO_GIVE_UP
        ready = [reply(process, pipe, latest - time.monotonic()) for *_, process, pipe in entries]
        for (name, contenders, process, pipe), found in zip(entries, ready, strict=True):
            if "failure" not in found:
                pipe.send("time")
                found = reply(process, pipe, _SECONDS_TO_MEASURE)
            yield name, {"results": dict.fromkeys(contenders, found)} if "failure" in found else found
    finally:  # only now: a process that ends disturbs the GPU
        for *_, process, _ in entries:
            process.kill()


def _row(name: str, contenders: Sequence[str], threads: int, deadline: float, pipe: Connection) -> None:
    import torch

    import onnxtrt
    from models import BENCHMARKS
    from onnxtrt.core.quiet import quiet
    from onnxtrt.core.tensors import tensor_leaves
    from onnxtrt.core.true_fp32 import true_fp32
    from onnxtrt.tools.timing import rivals
    from onnxtrt.tools.timing.race import Race, Result

    torch.set_num_threads(threads)
    model, args = BENCHMARKS[name]()
    model, args = model.cuda(), tuple(arg.cuda() for arg in args)
    with torch.no_grad(), true_fp32():
        race = Race(tensor_leaves(model(*args)))
    details: dict[str, Any] = {}

    def ours(fallback: bool = True) -> rivals.Thunk:
        fast = onnxtrt.convert(model, args, precision="fp16", fallback=fallback)
        if fallback:
            report = fast.report
            details.update(seconds=report.seconds, environment=report.environment, notes=report.notes)
            details["kernels"] = sorted({f"{entry.operator} in {entry.kernel}" for entry in report.kernels})
            details["flops"] = sum(segment.flops for segment in report.segments)
            details["weight_bytes"] = sum(2 * weight.numel() for weight in model.parameters())
        return lambda: fast(*args)

    results = {contender: Result(contender, failure=LATE) for contender in contenders}
    with quiet():
        with until(deadline):
            for contender in contenders:
                rival = RIVALS.get(contender)
                prepare = functools.partial(getattr(rivals, rival), model, args, torch.float16) if rival else ours
                race.enter(contender, prepare)
                if contender == OURS and details.get("kernels"):
                    race.enter(BARE, functools.partial(ours, fallback=False))
        pipe.send({})
        pipe.recv()
        results |= {result.name: result for result in race.run() if result.milliseconds or result.failure}
        pipe.send(details | {"results": {name: dataclasses.asdict(result) for name, result in results.items()}})
    pipe.recv()


if __name__ == "__main__":
    main()
