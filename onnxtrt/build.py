"""Network to plan, in the worker process."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from onnxtrt import __version__
from onnxtrt.building.worker import WorkerLost, shared_worker
from onnxtrt.core.cache import Cache, key_of
from onnxtrt.core.failures import machine_failure
from onnxtrt.core.network import Network, all_nodes, locate_weight, raw_bytes
from onnxtrt.core.segments import Plan, Profile
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.tensorrt_api import Target, card_advice, compiles_kernels_on_load

TIMEOUT_VARIABLE = "ONNXTRT_BUILD_TIMEOUT"
_ALIGNMENT = 256

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a network was not built. `nodes` has a reason for each node that TensorRT named, and may be empty."""

    message: str
    nodes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    crashed: bool = False


class Builder:
    """Parses and builds many related networks, writing each weight to disk only once. Use it in a `with` block.

    A failure of the machine, such as a lack of memory, is never a Refusal: it raises ConversionError.
    `builds` counts the builds that really ran, rather than coming from the cache.
    """

    def __init__(self, target: Target | None = None, cache: Cache | None = None) -> None:
        self.target, self.cache = target or Target(), cache or Cache()
        self.builds = 0
        self._worker = shared_worker(self.target.flavour, self.target.device)
        with _temporary_files():
            self._temporary = tempfile.TemporaryDirectory(prefix="onnxtrt-")
        self._folder = Path(self._temporary.name)
        self._offsets = _PerArray(self._append)
        self._digests = _PerArray(lambda array: hashlib.sha256(raw_bytes(array)).digest())

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *details: object) -> None:
        self._temporary.cleanup()

    def parse(self, network: Network, *profiles: Profile) -> Refusal | None:
        """A quick first filter. Only a build shows that a graph is supported."""
        result = self._ask(network, profiles, None)
        return result if isinstance(result, Refusal) else None

    def build(self, network: Network, *profiles: Profile) -> Plan | Refusal:
        """One engine with all of these profiles, in this order. A graph of fixed shapes needs none."""
        if self.cache.folder is None:
            return self._build(network, profiles, "")
        key = self.key(network, profiles)
        if (known := self._recall(key)) is not None:
            return known
        timings, timings_key = self._folder / "timings", key_of("timings", json.dumps(self.target.platform))
        if not timings.exists() and (saved := self.cache.get(timings_key)):
            with _temporary_files():
                timings.write_bytes(saved)
        result = self._build(network, profiles, key)
        self._remember(key, result)
        if timings.exists():
            self.cache.put(timings_key, timings.read_bytes())
        return result

    def _build(self, network: Network, profiles: Sequence[Profile], key: str) -> Plan | Refusal:
        self.builds += 1
        path = self._folder / "engine.plan"
        result = self._ask(network, profiles, str(path))
        if isinstance(result, Refusal):
            return result
        data, kernels = path.read_bytes(), self._folder / "kernels"
        path.unlink()
        return Plan(data, result, key, kernels.read_bytes() if kernels.exists() else None)

    def key(self, network: Network, profiles: Sequence[Profile] = ()) -> str:
        """Names this graph, with its weights, as built for this target."""
        target = self.target
        plugins = [(path, os.path.exists(path) and os.stat(path).st_mtime_ns) for path in target.plugins]
        settings = [__version__, target.platform, target.portable, target.workspace, target.detailed, plugins]
        settings += [dict(profile.shapes) for profile in profiles]
        weights = (self._digests[network.weights[name]] for name in sorted(network.weights))
        return key_of(json.dumps(settings, sort_keys=True), network.model.SerializeToString(), *weights)

    def _recall(self, key: str) -> Plan | Refusal | None:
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

    def _ask(self, network: Network, profiles: Sequence[Profile], plan: str | None) -> dict[str, str] | Refusal:
        target = self.target
        compiles = target.device is not None and compiles_kernels_on_load(target.flavour)
        request = {
            "model": str(self._write(network)),
            "plan": plan,
            "kernels": str(self._folder / "kernels") if compiles else None,
            "timings": str(self._folder / "timings"),
            "profiles": [dict(profile.shapes) for profile in profiles],
            "portable": target.portable or target.device is None,
            "workspace": target.workspace,
            "plugins": target.plugins,
            "detailed": target.detailed,
        }
        try:
            reply: dict[str, Any] = self._worker.ask(request, self._timeout(network))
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
            self._worker.stop()  # a CUDA error lasts as long as its process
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

    def _write(self, network: Network) -> Path:
        model, path = network.copy().model, self._folder / "model.onnx"
        with _temporary_files():
            for tensor in model.graph.initializer:
                if (array := network.weights.get(tensor.name)) is not None:
                    locate_weight(tensor, location="weights", offset=self._offsets[array], length=array.nbytes)
            path.write_bytes(model.SerializeToString())
        return path

    def _append(self, array: np.ndarray) -> int:
        with open(self._folder / "weights", "ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(raw_bytes(array))
        return offset


@contextlib.contextmanager
def _temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConversionError(
            f"cannot write the builder's files in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}. "
            "Free some space there, or point TMPDIR at another folder."
        ) from error


class _PerArray(Generic[T]):
    """Computes a value once for each array, without keeping the array alive."""

    def __init__(self, compute: Callable[[np.ndarray], T]) -> None:
        self._compute = compute
        self._known: dict[int, tuple[weakref.ref[np.ndarray], T]] = {}

    def __getitem__(self, array: np.ndarray) -> T:
        if id(array) not in self._known or self._known[id(array)][0]() is not array:
            self._known[id(array)] = weakref.ref(array), self._compute(array)
        return self._known[id(array)][1]
