"""Time whole jobs, whose shapes vary from call to call, in onnxtrt, torch.compile, eager PyTorch and static engines.

    python -m benchmarks.jobs [--rows REGEX] [--against NAME...] [--deadline SECONDS] [--static-shapes N] [--json FILE]

Each contender is prepared in a process of its own, all at once. Those that are ready by the deadline are then timed
one at a time, and each result is printed and written as it comes. The rivals have made one pass over the calls by
then, and onnxtrt none. Static engines are built for each call's shape, and replayed without any copy. They take long
to build, so `--static-shapes` keeps to the first few shapes, and onnxtrt is then compared with them on those calls.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.processes import Figures, reply
from benchmarks.tables import COMPILE, EAGER, OURS

STATIC = "static engines"
RIVALS = {"compile": COMPILE, "eager": EAGER, "static": STATIC}
# How many processes build the static engines of each job. TensorRT has no engine for the graph network.
STATIC_SHARDS = {"any_batch": 2, "embeddings": 4, "graph_network": 0, "small_model": 1}
_SECONDS_TO_MEASURE = 120
_COLUMNS = {
    "mean_ms": "mean ms",
    "worst_ms": "worst ms",
    "worst_ms_after_load": "worst ms after load",
    "error": "error",
    "gpu_mb": "GPU MB",
    "growth_mb": "growth, MB",
    "threads_gain": "8 threads / 1",
    "prepare_s": "prepare s",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the jobs whose name matches")
    parser.add_argument("--against", nargs="*", choices=RIVALS, default=list(RIVALS), help="the rivals")
    parser.add_argument("--deadline", type=float, default=600, metavar="SECONDS", help="for preparing")
    parser.add_argument("--long-run", type=int, default=10_000, metavar="CALLS", help="over which memory may not grow")
    parser.add_argument("--static-shapes", type=int, metavar="N", help="the most static engines for one job")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures")
    options = parser.parse_args()
    if not (names := [name for name in STATIC_SHARDS if re.search(options.rows, name)]):
        parser.error(f"no job matches; there are {', '.join(STATIC_SHARDS)}")
    os.environ["ONNXTRT_CACHE"] = "off"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    contenders = [OURS, *(RIVALS[name] for name in options.against)]
    results: dict[str, dict[str, Figures]] = {}
    for name, contender, figures in _race(names, contenders, options):
        results.setdefault(name, {})[contender] = figures
        print(name, contender, json.dumps(figures), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    print(render(results))


def render(results: Mapping[str, Mapping[str, Figures]]) -> str:
    rows = [["Job", "Contender", *_COLUMNS.values(), "time / onnxtrt's"], ["---"] * (len(_COLUMNS) + 3)]
    for name, job in results.items():
        for contender, figures in job.items():
            ours = job.get(OURS, {}).get("static_calls_ms" if contender == STATIC else "mean_ms")
            cells = [f"{float(f'{figures[key]:.3g}'):g}" if key in figures else "" for key in _COLUMNS]
            ratio = f"{figures['mean_ms'] / ours:.2f}" if ours and "mean_ms" in figures else ""
            rows.append([name, contender, *cells, figures.get("failure", ratio)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def merge(shards: Sequence[Figures]) -> Figures:
    """The figures of a contender whose calls were divided among several processes."""
    if len(shards) == 1 or any("failure" in shard for shard in shards):
        return next((shard for shard in shards if "failure" in shard), shards[0])
    merged = {key: sum(shard[key] for shard in shards) for key in ("calls", "gpu_mb", "prepare_s")}
    merged |= {key: max(shard[key] for shard in shards) for key in ("worst_ms", "error")}
    return merged | {"mean_ms": sum(shard["mean_ms"] * shard["calls"] for shard in shards) / merged["calls"]}


def _race(
    names: Sequence[str], contenders: Sequence[str], options: argparse.Namespace
) -> Iterator[tuple[str, str, Figures]]:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + options.deadline
    entries: dict[tuple[str, str], list[tuple[Any, Connection]]] = {}
    try:
        for contender in contenders:
            for name in names:
                for shard in range(shards := STATIC_SHARDS[name] if contender == STATIC else 1):
                    pipe, theirs = context.Pipe()
                    process = context.Process(target=_serve, args=(name, contender, shard, shards, options, theirs))
                    process.start()
                    theirs.close()
                    entries.setdefault((name, contender), []).append((process, pipe))
        ready = {key: [reply(*each, deadline - time.monotonic()) for each in entries[key]] for key in entries}
        for key, replies in ready.items():
            for (process, pipe), figures in zip(entries[key], replies, strict=True):
                if not any("failure" in each for each in replies):
                    pipe.send("measure")
                    figures |= reply(process, pipe, _SECONDS_TO_MEASURE)
            yield *key, merge(replies)
    finally:  # only now: a process that ends disturbs the GPU
        for processes in entries.values():
            for process, _ in processes:
                process.kill()


def _serve(name: str, contender: str, shard: int, shards: int, options: argparse.Namespace, pipe: Connection) -> None:
    import torch

    from benchmarks.contenders import measure, prepare
    from models.jobs import JOBS
    from onnxtrt.core.quiet import quiet

    torch.set_num_threads(2)
    try:
        with torch.no_grad(), quiet():
            job, start = JOBS[name](), time.perf_counter()
            prepared = prepare(job, contender, shard, shards, options.static_shapes)
            del job
            pipe.send({"prepare_s": time.perf_counter() - start})
            pipe.recv()
            pipe.send(measure(prepared, options.long_run))
    except Exception as error:
        pipe.send({"failure": " ".join(repr(error).split())[:300]})
    pipe.recv()


if __name__ == "__main__":
    main()
