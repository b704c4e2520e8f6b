"""Network to plan, in the worker process."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrt.errors import ConversionError
from onnxtrt.network import Network, locate_weight, raw_bytes
from onnxtrt.signature import ShapeRange
from onnxtrt.tensorrt_api import card_advice, choose_flavour
from onnxtrt.worker import WorkerLost, shared_worker

TIMEOUT_VARIABLE = "ONNXTRT_BUILD_TIMEOUT"
_DEFAULT_TIMEOUT = 3600.0
_ALIGNMENT = 256


@dataclasses.dataclass(frozen=True)
class Target:
    """What to build for. `device` is the GPU's index, or None without one, which makes the plan portable."""

    device: int | None = None
    portable: bool = False
    workspace: int | None = None
    plugins: tuple[str, ...] = ()

    @property
    def flavour(self) -> str:
        return choose_flavour(self.device is not None)


@dataclasses.dataclass(frozen=True)
class Profile:
    """The smallest, usual and largest `shapes` of the inputs, and `values` of those inputs that are sizes."""

    shapes: Mapping[str, ShapeRange] = dataclasses.field(default_factory=dict)
    values: Mapping[str, ShapeRange] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A serialised engine, and the types of its inputs and outputs."""

    data: bytes = dataclasses.field(repr=False)
    types: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a network was not built. `nodes` has a reason for each node that TensorRT named, and may be empty."""

    message: str
    nodes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    crashed: bool = False


class Builder:
    """Parses and builds many related networks, writing each weight to disk only once. Use it in a `with` block."""

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or Target()
        self.builds = 0
        self._worker = shared_worker(self.target.flavour, self.target.device)
        self._temporary = tempfile.TemporaryDirectory(prefix="onnxtrt-")
        self.folder = Path(self._temporary.name)
        self._written: dict[int, tuple[weakref.ref[np.ndarray], int]] = {}

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *details: object) -> None:
        self._temporary.cleanup()

    def parse(self, network: Network) -> Refusal | None:
        """A quick first filter. Only a build proves support."""
        result = self._ask(network, Profile(), None)
        return result if isinstance(result, Refusal) else None

    def build(self, network: Network, profile: Profile | None = None) -> Plan | Refusal:
        self.builds += 1
        path = self.folder / "engine.plan"
        result = self._ask(network, profile or Profile(), str(path))
        if isinstance(result, Refusal):
            return result
        data = path.read_bytes()
        path.unlink()
        return Plan(data, result)

    def _ask(self, network: Network, profile: Profile, plan: str | None) -> dict[str, str] | Refusal:
        request = {
            "model": str(self._write(network)),
            "plan": plan,
            "timings": str(self.folder / "timings"),
            "shapes": dict(profile.shapes),
            "values": dict(profile.values),
            "portable": self.target.portable or self.target.device is None,
            "workspace": self.target.workspace,
            "plugins": self.target.plugins,
        }
        try:
            reply: dict[str, Any] = self._worker.ask(request, float(os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)))
        except WorkerLost as error:
            return Refusal(str(error), crashed=True)
        if "types" in reply:
            return reply["types"]
        message = reply.get("failure") or reply["message"]
        if self.target.device is not None and (advice := card_advice(self.target.flavour, message)):
            raise ConversionError(f"the installed TensorRT refuses this GPU ({message}). {advice}")
        if "failure" in reply:
            raise ConversionError(message)
        return Refusal(message, reply.get("nodes", {}))

    def _write(self, network: Network) -> Path:
        model, path = network.copy().model, self.folder / "model.onnx"
        try:
            with open(self.folder / "weights", "ab") as file:
                for tensor in model.graph.initializer:
                    if (array := network.weights.get(tensor.name)) is None:
                        continue
                    if id(array) not in self._written or self._written[id(array)][0]() is not array:
                        file.write(bytes(-file.tell() % _ALIGNMENT))
                        self._written[id(array)] = weakref.ref(array), file.tell()
                        file.write(raw_bytes(array))
                    locate_weight(tensor, location="weights", offset=self._written[id(array)][1], length=array.nbytes)
            path.write_bytes(model.SerializeToString())
        except OSError as error:
            raise ConversionError(
                f"cannot write the builder's files in {self.folder.parent}: {error.strerror}. "
                "Free some space there, or point TMPDIR at another folder."
            ) from error
        return path
