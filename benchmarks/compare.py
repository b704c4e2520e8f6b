"""Time onnxtrt, eager PyTorch, torch.compile, Torch-TensorRT and the tuned plain route side by side, in fp16.

    python -m benchmarks.compare [--rows REGEX] [--against NAME...] [--json FILE]

Each row is prepared in a process of its own, all at once. Then the rows are timed one at a time.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import re
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.tables import BARE, COMPILE, EAGER, OURS, PLAIN, TORCH_TENSORRT, render

RIVALS = {PLAIN: "tuned_plain", EAGER: "eager", COMPILE: "torch_compile", TORCH_TENSORRT: "torch_tensorrt"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows whose name matches")
    parser.add_argument("--against", nargs="*", choices=RIVALS, default=list(RIVALS), metavar="NAME")
    parser.add_argument("--json", metavar="FILE", help="also write the figures, for benchmarks.chart")
    options = parser.parse_args()
    os.environ["ONNXTRT_CACHE"] = "off"

    import torch

    from models import BENCHMARKS
    from onnxtrt.core.files import write_bytes

    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if not (names := [name for name in BENCHMARKS if re.search(options.rows, name)]):
        parser.error(f"no row matches; there are {', '.join(BENCHMARKS)}")
    figures = _run_rows(names, options.against)
    if options.json:
        write_bytes(options.json, json.dumps(figures, indent=1).encode())
    print(render(figures))


def _run_rows(names: Sequence[str], against: Sequence[str]) -> dict[str, Any]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    threads = max(2 * (os.cpu_count() or 1) // len(names), 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(threads, 4)))
    for name in names:
        pipes[name], theirs = context.Pipe()
        context.Process(target=_row, args=(name, against, threads, theirs)).start()
        theirs.close()
    for name, pipe in pipes.items():
        pipe.recv()
        print(f"prepared {name}", flush=True)
    rows = {}
    for name, pipe in pipes.items():
        pipe.send("time")
        rows[name] = pipe.recv()
    for pipe in pipes.values():
        pipe.send("leave")  # only now: a process that ends disturbs the GPU
    return rows


def _row(name: str, against: Sequence[str], threads: int, pipe: Connection) -> None:
    import torch

    import onnxtrt
    from models import BENCHMARKS
    from onnxtrt.core.quiet import quiet
    from onnxtrt.tools.timing import rivals
    from onnxtrt.tools.timing.race import Race, tensors_in

    torch.set_num_threads(threads)
    model, args = BENCHMARKS[name]()
    with torch.no_grad():
        race = Race(tensors_in(model(*args)))
    details: dict[str, Any] = {}

    def ours(fallback: bool = True) -> rivals.Thunk:
        fast, given = onnxtrt.convert(model, args, precision="fp16", fallback=fallback), [arg.cuda() for arg in args]
        if fallback:
            report = fast.report
            details.update(seconds=report.seconds, environment=report.environment, notes=report.notes)
            details["kernels"] = sorted({f"{entry.operator} in {entry.kernel}" for entry in report.kernels})
            details["flops"] = sum(segment.flops for segment in report.segments)
            details["weight_bytes"] = sum(2 * weight.numel() for weight in model.parameters())
        return lambda: fast(*given)

    with quiet():
        race.enter(OURS, ours)
        if details.get("kernels"):
            race.enter(BARE, functools.partial(ours, fallback=False))
        for rival in against:
            race.enter(rival, functools.partial(getattr(rivals, RIVALS[rival]), model, args, torch.float16))
        pipe.send("ready")
        pipe.recv()
        pipe.send(details | {"results": {result.name: dataclasses.asdict(result) for result in race.run()}})
    pipe.recv()


if __name__ == "__main__":
    main()
