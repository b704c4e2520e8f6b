"""A bounded store on disk for plans, compiled kernels, timings and converted parts.

An entry is one file that starts with the checksum of the rest and appears by renaming, so processes need no lock,
and a damaged entry is only a miss. No failure of the cache fails a conversion.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from pathlib import Path

from onnxtrt.core.files import atomic_open
from onnxtrt.errors import InputError

FOLDER_VARIABLE, SIZE_VARIABLE = "ONNXTRT_CACHE", "ONNXTRT_CACHE_GB"
_DEFAULT_GIGABYTES = 8.0
_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_DRAFT = re.compile(r"\.onnxtrt-[0-9a-f]+\.part")
_ABANDONED_SECONDS = 3600


def key_of(*parts: str | bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


class Cache:
    """Without a `folder` it holds nothing."""

    def __init__(self, folder: Path | None = None, limit: int = 0) -> None:
        self.folder, self._limit = folder, limit

    @classmethod
    def from_environment(cls) -> Cache:
        setting = os.environ.get(FOLDER_VARIABLE, "")
        if setting.lower() in ("off", "0"):
            return cls()
        try:
            limit = int(float(os.environ.get(SIZE_VARIABLE, _DEFAULT_GIGABYTES)) * 2**30)
        except (ValueError, OverflowError):
            raise InputError(f"{SIZE_VARIABLE} is {os.environ[SIZE_VARIABLE]!r}. Set it to a number.") from None
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return cls(Path(setting or Path(home, "onnxtrt")), limit)

    def get(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        path = self.folder / f"{key}.entry"
        try:
            with open(path, "rb", buffering=0) as file:
                checksum, data = file.read(_DIGEST_BYTES), file.readall()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return data if checksum == _checksum(key, data) else None

    def put(self, key: str, *chunks: bytes | memoryview) -> None:
        """`get` gives the chunks back as one."""
        if self.folder is None or sum(map(len, chunks)) + _DIGEST_BYTES > self._limit:
            return
        with contextlib.suppress(OSError, InputError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_open(self.folder / f"{key}.entry", durable=False) as file:
                file.write(_checksum(key, *chunks))
                file.writelines(chunks)
            self._evict(self.folder)

    def _evict(self, folder: Path) -> None:
        """The least recently used go first. Files that are not ours are left alone."""
        entries = []
        for item in os.scandir(folder):
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY.fullmatch(item.name):
                    entries.append((item.stat().st_mtime_ns, item.stat().st_size, item.path))
                elif _DRAFT.fullmatch(item.name) and time.time() - item.stat().st_mtime > _ABANDONED_SECONDS:
                    os.unlink(item.path)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            if (total := total + size) > self._limit:
                Path(path).unlink(missing_ok=True)


def _checksum(key: str, *chunks: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(key.encode())
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()
