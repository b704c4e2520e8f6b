"""Telling a user what a file is when it is not what they think it is."""

import os
import re
import stat
from pathlib import Path

from onnxtrt.core.files import PathLike
from onnxtrt.errors import InputError

_EXPORT_FIRST = "Load it into the model's class and pass that model to onnxtrt.convert, or export it to ONNX."
_CONVERT_FIRST = "Convert it to ONNX first."
_HEAD_BYTES = 256

_LFS_POINTER = rb"version https://git-lfs"
_OTHER_FORMATS = {
    rb"[a-z]trt": "a TensorRT engine, which cannot be converted again. Give the model that it was built from.",
    rb"PK\x03\x04.*(data\.pkl|/version|/byteorder|/data/|archive_format)": (
        "a PyTorch file. Name an exported program .pt2 and TorchScript .pt. A state dict holds only weights: "
        "load it into the model's class and pass that model to onnxtrt.convert."
    ),
    rb"PK\x03\x04": "a zip archive. Unpack it; or, if it is a saved .onnxtrt model, open it with onnxtrt.load.",
    rb"\x80[\x02-\x05]": f"a pickle, such as a PyTorch state dict. {_EXPORT_FIRST}",
    rb'.{4}\x00{4}\{\s*"': f"a safetensors file, which holds only weights. {_EXPORT_FIRST}",
    rb".{4}ORTM": "in ONNX Runtime's own format. Give the ONNX file that it was made from.",
    rb".{4}TFL3": f"a TensorFlow Lite model. {_CONVERT_FIRST}",
    rb"\x89HDF": f"an HDF5 file. {_CONVERT_FIRST}",
    rb"GGUF": f"a GGUF file. {_CONVERT_FIRST}",
    rb"\x1f\x8b": "a gzip archive. Unpack it.",
    rb"\x93NUMPY": "a NumPy array. Give input data with --inputs.",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the model's raw file.",
}


def head_of(path: PathLike) -> bytes:
    """The first bytes of a file. Raises InputError unless it is a readable file that holds its real contents."""
    name = os.fspath(path)
    try:
        mode = os.stat(name).st_mode
        if not stat.S_ISREG(mode):
            raise InputError(f"{name} is {'a folder' if stat.S_ISDIR(mode) else 'not a plain file'}. Name a file.")
        with open(name, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', error)}. Check the path.") from error
    if not head:
        raise InputError(f"{name} is empty. Download or export it again.")
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    return head


def is_saved_outputs(path: PathLike) -> bool:
    """Whether this may be Polygraphy's: it writes JSON under any file name, or a folder of JSON files."""
    if os.path.isdir(path):
        return any(Path(path).glob("*.json"))
    return Path(path).suffix.lower() == ".json" or head_of(path).startswith((b"{", b"["))


def require_onnx(path: PathLike) -> None:
    """Raise an InputError if the file starts as some other format does."""
    head = head_of(path)
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            raise InputError(f"{os.fspath(path)} is not an ONNX model: it is {what}")
