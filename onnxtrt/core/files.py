"""Writing files so that a failure leaves the old contents and no part of the new."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnxtrt.errors import InputError

PathLike = str | os.PathLike[str]
PLAN_SUFFIXES = (".engine", ".plan", ".trt")
COMPILED_SUFFIXES = (*PLAN_SUFFIXES, ".onnxtrt")


@contextlib.contextmanager
def atomic_open(path: PathLike, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block ends normally. `durable` waits for the disk."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise InputError(f"cannot write {os.fspath(path)}: it is a folder or a device. Name a file.")
    draft = target.with_name(f".onnxtrt-{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # a private file stays private
                shutil.copymode(target, draft)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise InputError(
            f"cannot write {os.fspath(path)}: {error.strerror or error}. Choose a writable folder with enough space."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_bytes(path: PathLike, data: bytes | memoryview) -> None:
    with atomic_open(path) as file:
        file.write(data)
