"""The `.onnxtrt` file: an uncompressed zip of a JSON manifest and the blobs it names; see docs/saved-models.md.

Reading treats every byte as untrusted: nothing is extracted, imported, unpickled or evaluated.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import platform
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np
import onnx
from google.protobuf.message import Message

from onnxtrt import __version__
from onnxtrt.core.files import PathLike, atomic_open
from onnxtrt.core.network import Network, call_key, initializer, is_call, raw_bytes
from onnxtrt.core.options import Options, Tolerance
from onnxtrt.core.padding import Padding
from onnxtrt.core.program import State
from onnxtrt.core.segments import ONNXRUNTIME, TENSORRT, TORCH, Plan, Profile, Segment
from onnxtrt.core.settings import BuilderSettings
from onnxtrt.core.signature import Signature
from onnxtrt.core.tensors import dtype_name, to_numpy, to_torch, torch_dtype
from onnxtrt.errors import InputError, OnnxTrtError
from onnxtrt.report import Report
from onnxtrt.runtime.calling import onnx_file, python
from onnxtrt.runtime.calling.known_names import KnownNames
from onnxtrt.runtime.calling.saved_calls import AbsentCall, call_from_dict, call_to_dict, needs_source
from onnxtrt.runtime.part import BuiltPart

# A file is written in the oldest format that holds it.
FORMATS = (1, 2)
_MANIFEST, _CHECKSUM = "manifest.json", "manifest.sha256"
_GIVE_SOURCE = "Open it with onnxtrt.load(path, into=model), where `model` is what it was made from."
_OTHER_FORMATS = {
    rb"[a-z]trt": (
        "a bare TensorRT plan, which does not say how it is called. Run it with TensorRT's own runtime, "
        "or convert again and save as .onnxtrt."
    ),
    rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model. Give it to onnxtrt.convert.",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`.",
}

File = PathLike | BinaryIO


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """`platform` is the TensorRT release, the GPU and the system that the plans were built for.

    `source` is the manifest's key of that name. Only a model with Python around its engines has `more_parts`.
    """

    part: BuiltPart
    report: Report
    platform: Mapping[str, str]
    tolerance: Tolerance
    settings: BuilderSettings = dataclasses.field(default_factory=BuilderSettings)
    source: Mapping[str, Any] | None = None
    more_parts: Sequence[BuiltPart] = ()

    @property
    def parts(self) -> list[BuiltPart]:
        return [self.part, *self.more_parts]

    @property
    def has_python(self) -> bool:
        return bool({"host", "job"} & (self.source or {}).keys())

    def with_parts(self, parts: Sequence[BuiltPart]) -> SavedModel:
        return dataclasses.replace(self, part=parts[0], more_parts=parts[1:])


def write(target: File, contents: SavedModel) -> None:
    calling = [  # first what can be refused, so that a refusal costs no time
        {"convention": part.convention.to_dict(), "calls": {key: call_to_dict(x) for key, x in part.calls.items()}}
        for part in contents.parts
    ]
    manifest: dict[str, Any] = {
        "format": 2 if contents.has_python or _needs_format_2(contents.part) else 1,
        "onnxtrt": __version__,
        "source": contents.source,
        "platform": dict(contents.platform),
        "tolerance": dict(contents.tolerance) if isinstance(contents.tolerance, Mapping) else contents.tolerance,
        "settings": dataclasses.asdict(contents.settings),
        "report": contents.report.to_dict(),
    }
    opened = atomic_open(target) if isinstance(target, str | os.PathLike) else contextlib.nullcontext(binary(target))
    with opened as file, zipfile.ZipFile(file, "w") as zipped:
        blobs = _Writer(zipped)
        parts = [entry | blobs.part(part) for entry, part in zip(calling, contents.parts, strict=True)]
        manifest |= {"parts": parts} if contents.has_python else parts[0]
        text = json.dumps(manifest, indent=1, default=float).encode()
        blobs.member(_MANIFEST, text)
        blobs.member(_CHECKSUM, hashlib.sha256(text).hexdigest().encode())


def _needs_format_2(part: BuiltPart) -> bool:
    has_profiles = any(len(segment.profiles) > 1 for segment in part.segments)
    needs_python = any(map(needs_source, part.calls.values()))
    return bool(part.padding or part.original or has_profiles or needs_python or part.has_other_kernels)


def read(source: File, with_source: bool = False) -> SavedModel:
    """A file object is left open. `with_source` says that the caller has the Python that the file was made from."""
    if not isinstance(source, str | os.PathLike):
        file = binary(source)
        return _read(
            file if file.seekable() else io.BytesIO(file.read()), str(getattr(file, "name", "the file")), with_source
        )
    try:
        file = open(source, "rb")  # noqa: SIM115 (closed below; its errors are told apart from the contents')
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(source)}: {error.strerror}. Check the path.") from error
    with file:
        return _read(file if file.seekable() else io.BytesIO(file.read()), os.fspath(source), with_source)


def binary(file: Any) -> BinaryIO:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "seekable") or getattr(file, "closed", False):
        raise InputError(
            f"got a {type(file).__name__}. Give a path, or a file that is open in binary mode, such as io.BytesIO."
        )
    return file


def _read(file: BinaryIO, name: str, with_source: bool) -> SavedModel:
    try:
        if not zipfile.is_zipfile(file):
            _refuse_other_formats(file, name)
        with zipfile.ZipFile(file) as zipped:
            return _Reader(zipped).contents(name, with_source)
    except (OnnxTrtError, MemoryError):
        raise
    except Exception as error:  # a damaged zip, JSON or protobuf can raise almost anything
        cause = " ".join(str(error).split()) if isinstance(error, ValueError | zipfile.BadZipFile) else repr(error)
        raise InputError(
            f"{name} is damaged, or is not a saved onnxtrt model ({cause}). Copy it again, or convert and save again."
        ) from error


def _refuse_other_formats(file: BinaryIO, name: str) -> None:
    file.seek(0)
    head = file.read(64)
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            raise InputError(f"{name} is not a saved onnxtrt model: it is {what}")


class _Writer:
    """A blob is named by its checksum, so a weight that several graphs use is stored once."""

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped = zipped
        self._stored: set[str] = set()

    def member(self, name: str, data: bytes | memoryview) -> None:
        with self._zipped.open(zipfile.ZipInfo(name), "w", force_zip64=len(data) >= 2**30) as member:
            member.write(data)

    def blob(self, data: bytes | memoryview) -> str:
        if (checksum := hashlib.sha256(data).hexdigest()) not in self._stored:
            self._stored.add(checksum)
            self.member(f"blobs/{checksum}", data)
        return checksum

    def part(self, part: BuiltPart) -> dict[str, Any]:
        return {
            "name": part.name,
            "signature": dataclasses.asdict(part.signature),
            "outputs": {name: dtype_name(dtype) for name, dtype in part.outputs.items()},
            "padding": part.padding and dataclasses.asdict(part.padding),
            "graph": self.network(part.network),
            "original": part.original and self.network(part.original),
            "segments": [self.segment(segment) for segment in part.segments],
            "bare_plan": self.plan(part.bare_plan),
            "state": [
                {"input": state.input, "output": state.output, "initial": self.array(to_numpy(state.initial))}
                for state in part.state
            ],
            "feeds": [{name: self.array(array) for name, array in feed.items()} for feed in part.feeds],
        }

    def array(self, array: np.ndarray) -> dict[str, Any]:
        return {"blob": self.blob(raw_bytes(array)), "dtype": array.dtype.name, "shape": array.shape}

    def network(self, network: Network) -> dict[str, Any]:
        weights = {name: self.array(array) for name, array in network.weights.items()}
        return {"blob": self.blob(network.model.SerializeToString()), "weights": weights}

    def plan(self, plan: Plan | None) -> dict[str, Any] | None:
        return None if plan is None else {"blob": self.blob(plan.data), "types": dict(plan.types)}

    def segment(self, segment: Segment) -> dict[str, Any]:
        plan = self.plan(segment.plan)
        profiles = [dict(profile.shapes) for profile in segment.profiles] or [{}]
        shapes = {"profiles": profiles} if len(profiles) > 1 else {"ranges": profiles[0]}
        return {"backend": segment.backend, "graph": self.network(segment.network), **shapes, "plan": plan}


class _Reader:
    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped = zipped
        self._blobs: dict[str, bytes] = {}

    def contents(self, name: str, with_source: bool) -> SavedModel:
        text = self._member(_MANIFEST)
        if hashlib.sha256(text).hexdigest().encode() != self._member(_CHECKSUM):
            raise ValueError("the manifest does not match its checksum")
        manifest = json.loads(text)
        if manifest["format"] not in FORMATS:
            raise InputError(
                f"{name} has format {manifest['format']!r}, but the newest known is {FORMATS[-1]}. Upgrade onnxtrt."
            )
        source = manifest.get("source") and dict(manifest["source"])
        if "parts" in manifest and not with_source:
            raise InputError(f"{name} has engines for Python that is not in the file. {_GIVE_SOURCE}")
        known = KnownNames() if with_source else None
        first, *more = [self._part(entry, known) for entry in manifest.get("parts", [manifest])]
        if not with_source and (absent := [call for call in first.calls.values() if isinstance(call, AbsentCall)]):
            raise InputError(f"{name} calls {absent[0].name}, which is Python that is not in the file. {_GIVE_SOURCE}")
        saved = {"system": f"Linux {platform.machine()}"} | manifest["platform"]  # the first release ran only there
        built_for = {key: str(saved[key]) for key in ("tensorrt", "gpu", "system")}
        settings = BuilderSettings.from_dict(manifest.get("settings", {}))
        tolerance = Options(tolerance=manifest["tolerance"]).tolerance
        return SavedModel(first, Report.from_dict(manifest["report"]), built_for, tolerance, settings, source, more)

    def _part(self, entry: Mapping[str, Any], known: KnownNames | None) -> BuiltPart:
        convention = entry["convention"]
        part = BuiltPart(
            name=str(entry.get("name", "")),
            network=self._network(entry["graph"]),
            segments=[self._segment(item) for item in entry["segments"]],
            signature=Signature.from_dict(entry["signature"]),
            outputs={output: torch_dtype(dtype) for output, dtype in entry["outputs"].items()},
            convention=onnx_file.from_dict(convention)
            if convention["kind"] == "onnx"
            else python.from_dict(convention, known),
            state=[State(s["input"], s["output"], to_torch(self._array(s["initial"]))) for s in entry["state"]],
            calls={key: call_from_dict(item) for key, item in entry["calls"].items()},
            feeds=[{key: self._array(item) for key, item in feed.items()} for feed in entry["feeds"]],
            padding=Padding.from_dict(entry["padding"]) if entry.get("padding") else None,
            bare_plan=self._plan(entry.get("bare_plan")),
            original=self._network(entry["original"]) if entry.get("original") else None,
        )
        _check_consistent(part)
        return part

    def _member(self, name: str) -> bytes:
        if self._zipped.getinfo(name).compress_type != zipfile.ZIP_STORED:  # which bounds its size by the file's
            raise ValueError("it has a compressed member")
        return self._zipped.read(name)

    def _blob(self, checksum: str) -> bytes:
        if checksum not in self._blobs:
            self._blobs[checksum] = self._member(f"blobs/{checksum}")
            if hashlib.sha256(self._blobs[checksum]).hexdigest() != checksum:
                raise ValueError("a member does not match its checksum")
        return self._blobs[checksum]

    def _array(self, entry: Mapping[str, Any]) -> np.ndarray:
        return np.frombuffer(self._blob(entry["blob"]), np.dtype(str(entry["dtype"]))).reshape(entry["shape"])

    def _network(self, entry: Mapping[str, Any]) -> Network:
        model = onnx.ModelProto.FromString(self._blob(entry["blob"]))
        network = Network(model)
        for tensor in model.graph.initializer:
            if tensor.name in entry["weights"]:
                tensor.CopyFrom(initializer(tensor.name, self._array(entry["weights"][tensor.name]), network.weights))
        if sum(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in _tensors(model)) > len(network.weights):
            raise ValueError("a graph refers to a file outside the archive")
        return network

    def _segment(self, entry: Mapping[str, Any]) -> Segment:
        backend, plan = entry["backend"], entry["plan"]
        if backend not in (TENSORRT, TORCH, ONNXRUNTIME) or (backend == TENSORRT) != bool(plan):
            raise ValueError("a segment has an unknown backend")
        profiles = [
            Profile({name: (tuple(low), tuple(opt), tuple(high)) for name, (low, opt, high) in ranges.items()})
            for ranges in entry.get("profiles") or [entry["ranges"]]
        ]
        return Segment(backend, self._network(entry["graph"]), profiles if plan else (), self._plan(plan))

    def _plan(self, entry: Mapping[str, Any] | None) -> Plan | None:
        return Plan(self._blob(entry["blob"]), dict(entry["types"]), key=entry["blob"]) if entry else None


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: initializers, attributes, bodies, functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if isinstance(value, Message) else value:
                yield from _tensors(item)


def _check_consistent(part: BuiltPart) -> None:
    known = {spec.name for spec in part.signature.inputs}
    consistent = bool(part.feeds) and all(known <= feed.keys() for feed in part.feeds)
    if part.padding and part.padding.packing:
        known.add(part.padding.packing.slots)
    for segment in part.segments:
        keys = [call_key(node) for node in segment.network.nodes if is_call(node)]
        consistent &= known.issuperset(segment.network.input_names) and part.calls.keys() >= set(keys)
        consistent &= len(keys) <= (segment.backend == TORCH)
        known.update(segment.network.output_names)
    if not (
        consistent and known.issuperset(part.outputs) and all(state.output in part.outputs for state in part.state)
    ):
        raise ValueError("its segments do not match each other")
    part.signature.problem({name: array.shape for name, array in part.feeds[0].items()})  # raises on a bad condition
