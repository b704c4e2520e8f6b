"""Network to plan, in worker processes."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import queue
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from onnxtrt import __version__
from onnxtrt.building.files import BuildFolder, writing_files
from onnxtrt.building.worker import Worker, WorkerLost, shared_worker
from onnxtrt.core.cache import Cache, key_of
from onnxtrt.core.failures import machine_failure
from onnxtrt.core.files import write_bytes
from onnxtrt.core.network import Network, all_nodes, raw_bytes
from onnxtrt.core.per_array import PerArray
from onnxtrt.core.segments import Plan, Profile, Segment
from onnxtrt.core.threads import map_in_threads
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.tensorrt_api import Target, card_advice, compiles_kernels_on_load

TIMEOUT_VARIABLE = "ONNXTRT_BUILD_TIMEOUT"
_MUCH_TO_WRITE = 2**24  # bytes of weights
_MOST_WORKERS, _CORES_PER_WORKER = 4, 4


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a network was not built. `nodes` has a reason for each node that TensorRT named, and may be empty."""

    message: str
    nodes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    crashed: bool = False


class Builder:
    """Parses and builds many related networks, writing each weight to disk only once. Use it in a `with` block.

    A failure of the machine, such as a lack of memory, is never a Refusal: it raises ConversionError.
    `builds` counts the builds that really ran, rather than coming from the cache. `compiled` has the kernels that RTX
    has compiled, by the structure of their graph, which later builds start from.
    """

    def __init__(self, target: Target | None = None, cache: Cache | None = None) -> None:
        self.target, self.cache = target or Target(), cache or Cache()
        self.builds = 0
        # Classic TensorRT times kernels while it builds, so it must have the GPU to itself.
        self._shares_gpu = compiles_kernels_on_load(self.target.flavour)
        count = min((os.cpu_count() or 1) // _CORES_PER_WORKER, _MOST_WORKERS) if self._shares_gpu else 1
        self._workers = [shared_worker(self.target.flavour, self.target.device, n) for n in range(max(count, 1))]
        self._idle = queue.PriorityQueue[int]()
        for number in range(len(self._workers)):
            self._idle.put(number)
        self._threads = ThreadPoolExecutor(len(self._workers))
        self._started: dict[Hashable, tuple[Network, Future[Plan | Refusal]]] = {}
        self._writer, self._writing = ThreadPoolExecutor(1), dict[str, Future[None]]()  # to the cache
        self._folder = BuildFolder()
        self.compiled: dict[Hashable, bytes] = {}
        self._digests = PerArray(lambda array: hashlib.sha256(raw_bytes(array)).digest())
        self._timings = self._folder.path / "timings"
        self._timing_file = None if self._shares_gpu else self.target.timing_cache
        self._given_timings = ""  # their checksum: they decide which kernels a plan gets
        if self._timing_file is not None and self._timing_file.exists():
            with writing_files():
                self._timings.write_bytes(given := self._timing_file.read_bytes())
            self._given_timings = key_of(given)

    def __enter__(self) -> Builder:
        self._workers[0].start(self._folder.path)
        return self

    def __exit__(self, *details: object) -> None:
        self.abandon()
        self._threads.shutdown()
        self._writer.shutdown()
        for worker in self._workers[1:]:  # each holds memory on the GPU
            worker.stop(wait=False)
        try:
            if self._timing_file is not None and self._timings.exists():
                write_bytes(self._timing_file, self._timings.read_bytes())
        finally:
            self._folder.remove()

    def start_all_workers(self) -> None:
        for worker in self._workers:
            worker.start(self._folder.path, warm_up=True)

    def parse(self, network: Network, *profiles: Profile) -> Refusal | None:
        """A quick first filter. Only a build shows that a graph is supported."""
        with self._folder.holding(network, blank=network.weight_bytes > _MUCH_TO_WRITE) as path:
            result = self._ask(network, {"model": str(path), "plan": None}, profiles)
        return result if isinstance(result, Refusal) else None

    def supports(self, network: Network, *profiles: Profile) -> Refusal | None:
        """Build at the lowest optimisation level. A fault in TensorRT's optimiser may show only in a full build."""
        result = self._cached_build(network, profiles, quick=True)
        return result if isinstance(result, Refusal) else None

    def start(self, network: Network, *profiles: Profile) -> None:
        """Begin a build in the background, if it can share the GPU. `build` of the same graph waits for it."""
        if self._shares_gpu and (request := _identity(network, profiles)) not in self._started:
            if network.weight_bytes > _MUCH_TO_WRITE:  # a thread would wait for the GIL at each weight
                self._folder.write_weights(network)
            self._started[request] = network, self._threads.submit(self._cached_build, network, profiles)

    def start_all(self, segments: Sequence[Segment]) -> None:
        """One of each structure goes first, so that the others find its kernels compiled."""
        firsts = {_structure(segment.network): segment for segment in reversed(segments)}
        for segment in (*reversed(firsts.values()), *segments):
            self.start(segment.network, *segment.profiles)

    def build(self, network: Network, *profiles: Profile) -> Plan | Refusal:
        """One engine with all of these profiles, in this order. A graph of fixed shapes needs none."""
        if not self._started or (request := _identity(network, profiles)) not in self._started:
            return self._cached_build(network, profiles)
        result = self._started[request][1].result()
        del self._started[request]
        return result

    def abandon(self) -> None:
        """End the builds that were started and are no longer wanted."""
        running = [future for _, future in self._started.values() if not future.cancel()]
        self._started.clear()
        while wait(running, timeout=0.2).not_done:
            for worker in self._workers:
                worker.stop()

    def _cached_build(self, network: Network, profiles: Sequence[Profile], quick: bool = False) -> Plan | Refusal:
        if self.cache.folder is None:
            return self._build(network, profiles, "", quick)
        key = key_of(self.key(network, profiles), "quick") if quick else self.key(network, profiles)
        if (known := self.recall(key)) is not None:
            return known
        timings, timings_key = self._timings, key_of("timings", json.dumps(self.target.platform))
        if not timings.exists() and (saved := self.cache.get(timings_key)):
            with writing_files():
                timings.write_bytes(saved)
        result = self._build(network, profiles, key, quick)
        self._writing[key] = self._writer.submit(self._remember, key, result)
        if timings.exists():
            self.cache.put(timings_key, timings.read_bytes())
        return result

    def _build(self, network: Network, profiles: Sequence[Profile], key: str, quick: bool) -> Plan | Refusal:
        self.builds += 1
        compiles = self.target.device is not None and compiles_kernels_on_load(self.target.flavour)
        with self._folder.holding(network) as path:
            plan, kernels = path.with_suffix(".plan"), path.with_suffix(".kernels")
            files = {"model": str(path), "plan": str(plan), "kernels": str(kernels) if compiles else None}
            if known := self.compiled.get(structure := _structure(network)):
                with writing_files():
                    kernels.write_bytes(known)
            result = self._ask(network, {**files, "quick": quick}, profiles)
            if isinstance(result, Refusal):
                return result
            if quick:
                return Plan(b"", result)
            if not compiles:
                return Plan(plan.read_bytes(), result, key)
            compiled = kernels.read_bytes()
            self.compiled[structure] = max(compiled, self.compiled.get(structure, b""), key=len)
            return Plan(plan.read_bytes(), result, key, compiled)

    def key(self, network: Network, profiles: Sequence[Profile] = ()) -> str:
        """Names this graph, with its weights, as built for this target."""
        weights = map_in_threads(lambda name: self._digests[network.weights[name]], sorted(network.weights))
        ranges = json.dumps([dict(profile.shapes) for profile in profiles], sort_keys=True)
        return key_of(self.target_key, ranges, network.model.SerializeToString(), *weights)

    @property
    def target_key(self) -> str:
        """Names all that a plan depends on besides its graph."""
        target = self.target
        plugins = [(path, os.path.exists(path) and os.stat(path).st_mtime_ns) for path in target.plugins]
        settings = [__version__, target.platform, dataclasses.asdict(target.settings), plugins, self._given_timings]
        return key_of(json.dumps(settings, sort_keys=True))

    def recall(self, key: str) -> Plan | Refusal | None:
        """The outcome of an earlier build, if the cache still has it."""
        if key in self._writing:
            self._writing[key].result()
        if (entry := self.cache.get(key_of(key, "outcome"))) is None:
            return None
        outcome = json.loads(entry)
        if "refusal" in outcome:
            return Refusal(**outcome["refusal"])
        data = self.cache.get(key) if "types" in outcome else None
        return None if data is None else Plan(data, outcome["types"], key)

    def _remember(self, key: str, result: Plan | Refusal) -> None:
        if isinstance(result, Plan):
            self.cache.put(key, result.data)
            self.cache.put(key_of(key, "outcome"), json.dumps({"types": result.types}).encode())
        elif not result.crashed:
            self.cache.put(key_of(key, "outcome"), json.dumps({"refusal": dataclasses.asdict(result)}).encode())

    @contextlib.contextmanager
    def _idle_worker(self) -> Iterator[Worker]:
        number = self._idle.get()
        try:
            yield self._workers[number]
        finally:
            self._idle.put(number)

    def _ask(self, network: Network, request: dict[str, Any], profiles: Sequence[Profile]) -> dict[str, str] | Refusal:
        target = self.target
        portable = target.settings.portable or target.device is None
        settings = {
            "quick": False,
            "folder": str(self._folder.path),
            "timings": str(self._timings),
            "profiles": [dict(profile.shapes) for profile in profiles],
            "settings": dataclasses.asdict(dataclasses.replace(target.settings, portable=portable)),
            "plugins": target.plugins,
        }
        try:
            with self._idle_worker() as worker:
                reply = worker.ask(settings | request, self._timeout(network))
        except WorkerLost as error:
            if error.killed:
                raise ConversionError(f"{error}, perhaps for want of memory. Free some and try again.") from error
            if failure := machine_failure(error.output, [], has_gpu=False):  # any crash on a GPU may mention CUDA
                raise ConversionError(failure) from error
            return Refusal(str(error), crashed=True)
        if "types" in reply:
            return reply["types"]
        message = reply.get("failure") or reply["message"]
        if target.device is not None and (advice := card_advice(target.flavour, message)):
            raise ConversionError(f"the installed TensorRT refuses this GPU ({message}). {advice}")
        errors = " ".join(dict.fromkeys(filter(None, (message, reply.get("logged")))))
        if failure := reply.get("failure") or machine_failure(errors, reply["warnings"], target.device is not None):
            worker.stop()  # a CUDA error lasts as long as its process
            raise ConversionError(failure)
        return Refusal(message, reply.get("nodes", {}))

    def _timeout(self, network: Network) -> float:
        """Seconds after which a build counts as hung: about twenty times what it needs."""
        if setting := os.environ.get(TIMEOUT_VARIABLE):
            try:
                return abs(float(setting))
            except ValueError:
                raise InputError(f"{TIMEOUT_VARIABLE} is {setting!r}. Set it to a number of seconds.") from None
        seconds = 60 + 0.5 * sum(1 for _ in all_nodes(network.nodes)) + 300 * network.weight_bytes / 2**30
        # A builder that does not leave its kernels until the engine is loaded compiles and times many of them.
        return seconds if compiles_kernels_on_load(self.target.flavour) else 20 * seconds


def _structure(network: Network) -> Hashable:
    """Graphs that agree in this, as a model's blocks do, mostly need the same kernels. RTX compiles any that lack."""
    inputs = (value.type.SerializeToString() for value in network.inputs)
    return tuple(node.op_type for node in network.nodes), *inputs


def _identity(network: Network, profiles: Sequence[Profile]) -> Hashable:
    """A graph of fixed shapes is the same request with an empty profile as with none."""
    weights = tuple((name, id(array)) for name, array in sorted(network.weights.items()))
    return network.model.SerializeToString(), weights, repr([profile for profile in profiles if profile.shapes])
