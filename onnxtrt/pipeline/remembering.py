"""Keeping a converted part in the cache, so that the same conversion need not search, time, build or crash again.

The key covers the graph, its weights, the options, and the trials with PyTorch's results for them. So the checks that
passed would pass again, and only the last, on the converted model as a whole, is made anew.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import onnx
import torch

from onnxtrt import surgery
from onnxtrt.core.cache import key_of
from onnxtrt.core.network import Feed, Network, raw_bytes
from onnxtrt.core.padding import Padding
from onnxtrt.core.program import Call, Part
from onnxtrt.core.segments import Plan, Profile, Segment
from onnxtrt.core.tensors import dtype_name, tensor_leaves, torch_dtype
from onnxtrt.pipeline.job import Job
from onnxtrt.report import Report
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart

_ALIGNMENT = 64
_FROM_CACHE = "From the cache: this check passed earlier, on the same graph, weights and data."


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """What the conversion of a part decided, as the cache had it, with its engines loaded."""

    network: Network
    segments: Sequence[Segment]
    outputs: Mapping[str, torch.dtype]
    padding: Padding | None
    bare_plan: Plan | None
    executor: Executor
    report: Report

    def built(self, part: Part, feeds: Sequence[Feed]) -> BuiltPart:
        return BuiltPart(
            part.name,
            self.network,
            self.segments,
            part.signature,
            self.outputs,
            part.convention,
            part.state,
            part.calls,
            feeds,
            self.padding,
            bare_plan=self.bare_plan,
        )


class Recall:
    """The cache's parts for one conversion.

    Only a traced graph has a key. So the parts that a conversion like this one last ended with can be loaded while
    the model is traced, and each is used only if its key then comes up.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._loading: dict[str, Future[Entry | None]] = {}
        self._keys: list[str] = []

    @contextlib.contextmanager
    def prefetching(self, sample: Any) -> Iterator[None]:
        job = self._job
        if not _is_on(job):
            yield
            return
        about = job.report.model, job.options.precision, job.options.shapes, [x.shape for x in tensor_leaves(sample)]
        latest = key_of("latest", job.builder.target_key, repr(about))
        keys = json.loads(job.cache.get(latest) or "[]")
        self._loading = {key: job.background.submit(_load, job, key, {}) for key in keys}
        job.is_prefetching = bool(keys)
        try:
            yield
        finally:
            self._discard()
        if self._keys != keys:
            job.cache.put(latest, json.dumps(self._keys).encode())

    def entry(self, key: str, calls: Mapping[str, Call]) -> Entry | None:
        self._keys += [] if calls else [key]  # operators in Python come only with the trace
        if (loading := self._loading.pop(key, None)) is not None and loading.exception() is None:
            return loading.result()
        self._discard()
        return _load(self._job, key, calls)

    def _discard(self) -> None:
        """They hold memory on the GPU."""
        wait([loading for loading in self._loading.values() if not loading.cancel()])
        self._loading.clear()


class PartCache:
    """The cache's entry for one part. Its plans are entries of their own, which the builder keeps."""

    def __init__(self, job: Job, part: Part) -> None:
        self._job, self._part = job, part

    def remember(self, built: BuiltPart, report: Report) -> None:
        if not _is_on(self._job):
            return
        weights = _Weights()
        entry = {
            "graph": weights.add(built.network),
            "segments": [
                {
                    "backend": segment.backend,
                    "graph": weights.add(segment.network),
                    "profiles": [dict(profile.shapes) for profile in segment.profiles],
                    "plan": segment.plan and segment.plan.key,
                }
                for segment in built.segments
            ],
            "outputs": {name: dtype_name(dtype) for name, dtype in built.outputs.items()},
            "padding": built.padding and dataclasses.asdict(built.padding),
            "bare_plan": built.bare_plan and built.bare_plan.key,
            "report": report.to_dict(),
        }
        job = self._job
        job.background.submit(job.cache.put, key_of(self._key, "weights"), *weights.chunks)
        job.background.submit(job.cache.put, self._key, json.dumps(entry).encode())

    def entry(self, recall: Recall) -> Entry | None:
        return recall.entry(self._key, self._part.calls) if _is_on(self._job) else None

    @functools.cached_property
    def _key(self) -> str:
        job, part = self._job, self._part
        options = job.options
        settings = [options.precision, options.tolerance, options.fallback, options.one_engine, options.error_plot]
        settings.append(repr(options.layer_precisions))
        arrays = [item for trial in part.trials for item in (*trial.feed.items(), *(trial.expected or {}).items())]
        labels = [(trial.label, trial.given) for trial in part.trials], [(k, x.shape, x.dtype) for k, x in arrays]
        about = repr([part.name, part.signature, settings, [step.name for step in surgery.all_passes()], labels])
        return key_of("part", job.builder.key(part.network), about, *(raw_bytes(array) for _, array in arrays))


def _is_on(job: Job) -> bool:
    """The user's own rewrites may have changed, and no key would show it."""
    return job.cache.folder is not None and not surgery.has_user_passes()


def _load(job: Job, key: str, calls: Mapping[str, Call]) -> Entry | None:
    if (text := job.cache.get(key)) is None:
        return None
    entry, segments = json.loads(text), []
    keys = list(filter(None, [entry["bare_plan"], *(each["plan"] for each in entry["segments"])]))
    with ThreadPoolExecutor() as threads:
        weights = threads.submit(job.cache.get, key_of(key, "weights"))
        plans: dict[str, Any] = dict(zip(keys, threads.map(job.builder.recall, keys), strict=True))
    if (data := weights.result()) is None or not all(isinstance(plan, Plan) for plan in plans.values()):
        return None
    for each in entry["segments"]:
        plan = plans.get(each["plan"])
        ranges = ({k: (tuple(a), tuple(b), tuple(c)) for k, (a, b, c) in p.items()} for p in each["profiles"])
        segments.append(Segment(each["backend"], _network(each["graph"], data), list(map(Profile, ranges)), plan))
    report = Report.from_dict(entry["report"])
    for stage in report.stages:
        stage.note = f"{stage.note} {_FROM_CACHE}".strip() if stage.checked else stage.note
    outputs = {name: torch_dtype(dtype) for name, dtype in entry["outputs"].items()}
    padding = entry["padding"] and Padding.from_dict(entry["padding"])
    network, bare_plan = _network(entry["graph"], data), plans.get(entry["bare_plan"])
    executor = Executor(segments, calls, outputs, job.target, job.cache, padding)
    return Entry(network, segments, outputs, padding, bare_plan, executor, report)


class _Weights:
    """The weights of several networks, end to end, with each array once."""

    def __init__(self) -> None:
        self.chunks: list[bytes | memoryview] = []
        self._offsets: dict[int, int] = {}
        self._size = 0

    def add(self, network: Network) -> dict[str, Any]:
        for array in network.weights.values():
            if id(array) not in self._offsets:
                gap = -array.nbytes % _ALIGNMENT
                self._offsets[id(array)] = self._size
                self.chunks += [raw_bytes(array), bytes(gap)]
                self._size += array.nbytes + gap
        places = {name: [x.shape, x.dtype.name, self._offsets[id(x)]] for name, x in network.weights.items()}
        return {"model": base64.b64encode(network.model.SerializeToString()).decode(), "weights": places}


def _network(entry: dict[str, Any], data: bytes) -> Network:
    weights = {
        name: np.ndarray(shape, dtype, data, offset) for name, (shape, dtype, offset) in entry["weights"].items()
    }
    return Network(onnx.ModelProto.FromString(base64.b64decode(entry["model"])), weights)
