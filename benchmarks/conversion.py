"""Time the conversion itself, in fp16: the tuned plain route, onnxtrt with an empty cache, and onnxtrt a second time.

    python -m benchmarks.conversion [--rows REGEX] [--json FILE]

Each figure comes from a new process that has put the model on the GPU, and has the machine to itself. It lasts until
the first call has ended, and includes the imports that the route needs.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

ROUTES = PLAIN, FIRST, SECOND = "Tuned plain", "onnxtrt, first time", "onnxtrt, second time"
_DEADLINE = 300  # seconds for one route on one row
_CACHES = "ONNXTRT_CACHE", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR"

Seconds = dict[str, dict[str, float]]


def main() -> None:
    from models import BENCHMARKS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows whose name matches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures")
    options = parser.parse_args()
    if not (names := [name for name in BENCHMARKS if re.search(options.rows, name)]):
        parser.error(f"no row matches; there are {', '.join(BENCHMARKS)}")
    results: Seconds = {}
    for name, route, seconds in _measure(names):
        results.setdefault(name, {})[route] = seconds
        print(f"{name}, {route}: {seconds:.1f} s", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    print(render(results))


def render(results: Mapping[str, Mapping[str, float]]) -> str:
    ratios = {name: [row[FIRST] / row[PLAIN], row[SECOND] / row[PLAIN]] for name, row in results.items()}
    means = [math.prod(column) ** (1 / len(column)) for column in zip(*ratios.values(), strict=True)]
    lines = [["Row", *ROUTES, "First / plain", "Second / plain"], ["---"] * 6]
    for name, row in results.items():
        lines.append([name, *(f"{row[route]:.1f}" for route in ROUTES), *(f"{ratio:.2f}" for ratio in ratios[name])])
    lines.append(["Geometric mean", "", "", "", *(f"{mean:.2f}" for mean in means)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _measure(names: Sequence[str]) -> Iterator[tuple[str, str, float]]:
    """All the processes make their models at once, and then wait for their turns."""
    context, waiting = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            for route in ROUTES:
                caches = os.path.join(folder, name, "plain" if route == PLAIN else "ours")
                ours, theirs = context.Pipe()
                process = context.Process(target=_route, args=(name, route, caches, theirs), daemon=True)
                process.start()
                theirs.close()
                waiting.append((name, route, process, ours))
        for *_, pipe in waiting:
            pipe.recv()
        for name, route, process, pipe in waiting:
            pipe.send("start")
            if not pipe.poll(_DEADLINE):
                raise SystemExit(f"{name}, {route}: no result in {_DEADLINE} s")
            try:
                seconds = pipe.recv()
            except EOFError:  # it has printed its error
                seconds = math.nan
            yield name, route, seconds
            process.kill()
            process.join()


def _route(name: str, route: str, caches: str, pipe: Connection) -> None:
    """The driver and Triton keep compiled kernels too, and no route may gain by another's."""
    os.environ.update({variable: os.path.join(caches, variable) for variable in _CACHES})

    import torch

    from models import BENCHMARKS

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # while all the other processes make their models too
    model, arguments = BENCHMARKS[name]()
    torch.set_num_threads(threads)
    model, arguments = model.cuda(), tuple(argument.cuda() for argument in arguments)
    torch.cuda.synchronize()
    pipe.send("ready")
    pipe.recv()
    start = time.perf_counter()
    if route == PLAIN:
        from onnxtrt.tools.timing.rivals import tuned_plain

        tuned_plain(model, arguments, torch.float16)()
    else:
        import onnxtrt

        fast = onnxtrt.convert(model, arguments, precision="fp16")
        fast(*arguments)
        print(*(f"{step} {seconds:.1f} s;" for step, seconds in fast.report.seconds.items()), flush=True)
    torch.cuda.synchronize()
    pipe.send(time.perf_counter() - start)


if __name__ == "__main__":
    main()
