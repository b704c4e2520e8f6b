"""Reading inputs and saved outputs from `.npz`, `.npy`, Polygraphy's JSON or a folder. No file can run code."""

import base64
import contextlib
import io
import json
import pickle
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from onnxtrt.core.files import PathLike
from onnxtrt.core.network import Feed
from onnxtrt.errors import InputError
from onnxtrt.onnx_source.formats import head_of

CallData = Feed | tuple[np.ndarray, ...]

_SUFFIXES = (".npz", ".npy", ".json")
_DAMAGE = (ValueError, TypeError, KeyError, OSError, EOFError, RuntimeError, MemoryError, SyntaxError, TokenError)


def read_calls(paths: Iterable[PathLike], input_names: Callable[[], Sequence[str]] = list) -> list[CallData]:
    """Each call is a mapping by input name, or a tuple where the file gives no names.

    A `.npy` file is a call of its own if the model has one input. If it has several, files named after them are one
    call. `input_names` is asked only when that matters, since it may have to read the model.
    """
    files = [file for path in map(Path, paths) for file in _files_in(path)]
    bare = [file for file in files if file.suffix.lower() == ".npy"]
    names = input_names() if bare else ()
    if len(names) <= 1:
        return [call for file in files for call in _read(file)]
    return [*_gather(bare, names), *(call for file in files if file not in bare for call in _read(file))]


def read_saved_outputs(path: Path) -> list[tuple[str, list[Feed]]]:
    """Each runner's name and its outputs in every iteration, from a file or folder of `polygraphy run --save-outputs`.

    Polygraphy's own reader is not used, because it passes saved PyTorch tensors to an unrestricted `torch.load`.
    """
    runners: defaultdict[tuple[int, str], list[Feed]] = defaultdict(list)
    advice = "Give what `polygraphy run --save-outputs` wrote, or an ONNX file."
    for file in _files_in(path):
        with _reading(f"saved outputs from {file}", advice):
            data = json.loads(file.read_bytes())
            if not _is_run_results(data):
                raise ValueError("it does not hold the results of Polygraphy's runners")
            for place, (runner, iterations) in enumerate(data["lst"]):
                for each in iterations:
                    outputs = {name: _decode(lazy["values"]) for name, lazy in each["outputs"].items()}
                    if any(array.dtype == object for array in outputs.values()):
                        raise ValueError("an output is not a tensor")
                    runners[place, str(runner)].append(outputs)
    if not runners or any(each.keys() != results[0].keys() for results in runners.values() for each in results):
        raise InputError(f"{path} holds no outputs, or not the same ones in every iteration. {advice}")
    return [(runner, results) for (_, runner), results in runners.items()]


def _is_run_results(data: Any) -> bool:
    return isinstance(data, dict) and data.get("polygraphy_class") == "RunResults"


def _gather(files: Sequence[Path], names: Sequence[str]) -> list[Feed]:
    """One call, or one for each folder if there are more files than inputs."""
    spellings = {re.sub(r"[/:\\]", "_", name): name for name in names} | {name: name for name in names}
    calls: defaultdict[Path | None, Feed] = defaultdict(dict)
    for file in files:
        if file.stem not in spellings:
            raise InputError(
                f"{file} is one array, but the model takes {', '.join(map(repr, names))}. "
                "Name each .npy file after its input, or put them in one .npz file."
            )
        calls[file.parent if len(files) > len(names) else None][spellings[file.stem]] = _read(file)[0][0]
    return list(calls.values())


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES and file.name[0] != ".")
    if not files:
        raise InputError(f"the folder {path} has no .npz, .npy or .json file. Put the input data there.")
    return files


def _read(path: Path) -> list[Any]:
    head = head_of(path)
    with _reading(f"input data from {path}", "Save plain arrays with numpy.savez."):
        if head.startswith(b"\x93NUMPY"):
            return [(np.load(path, allow_pickle=False),)]
        if path.suffix.lower() == ".npz" and head.startswith(b"PK"):
            return [_read_npz(path)]
        if path.suffix.lower() == ".json" or head.startswith(b"["):
            return _read_json(json.loads(path.read_bytes()))
    raise InputError(f"{path} is not .npz, .npy or Polygraphy's JSON. Save the inputs with numpy.savez.")


@contextlib.contextmanager
def _reading(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, AttributeError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "allow_pickle" in str(error)  # NumPy has no exception type for this refusal
        cause = "it holds Python objects, and pickles are never loaded" if is_pickle else error
        raise InputError(f"cannot read {what}: {cause}. {advice}") from error


def _read_npz(path: Path) -> CallData:
    with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.files}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("it is not an archive of arrays")
    unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return tuple(arrays.values()) if unnamed else arrays


def _read_json(data: Any) -> list[Feed]:
    if _is_run_results(data):
        raise ValueError("it holds Polygraphy's outputs, not what --save-inputs wrote")
    calls = [data] if isinstance(data, dict) else data
    if not isinstance(calls, list) or not calls or not all(isinstance(call, dict) for call in calls):
        raise ValueError("it is not a list of {input name: array}")
    return [{name: _decode(value) for name, value in call.items()} for call in calls]


def _decode(value: Any) -> np.ndarray:
    """Polygraphy stores an array as the base64 of a `.npy` file. Nested lists of numbers will do too."""
    if not isinstance(value, dict):
        return np.asarray(value)
    if "tensor" in value:
        return _decode_tensor(base64.b64decode(value["tensor"]))
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)


def _decode_tensor(data: bytes) -> np.ndarray:
    """What `torch.save` wrote. PyTorch's restricted reader builds tensors, and calls nothing that the file names."""
    import torch  # it takes seconds, and other data does without it

    from onnxtrt.core.tensors import to_numpy

    try:
        tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        tensor = None
    if not isinstance(tensor, torch.Tensor):
        raise ValueError("it holds Python objects other than tensors, and such pickles are never loaded")
    return to_numpy(tensor)
