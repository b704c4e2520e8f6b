"""The builder's own process. A crash or a hang there costs one request, not the user's program."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, Any

from onnxtrt.core.quiet import VERBOSE_VARIABLE
from onnxtrt.errors import ConversionError

_LINES_KEPT = 5
if sys.platform == "win32":
    _KILLED = (0xC000013A, 0xC0000017, 0xC000012D)  # by the console, and for want of memory or of a page file
else:
    _KILLED = (-signal.SIGKILL, -signal.SIGTERM)


class WorkerLost(Exception):
    """The worker died or hung on a request. If it was `killed`, the cause lies outside the request.

    `output` is the last that it printed before a crash.
    """

    def __init__(self, message: str, killed: bool = False, output: str = "") -> None:
        super().__init__(message)
        self.killed, self.output = killed, output


class Worker:
    """Started on the first request, and again after it was lost. It ends when its input closes."""

    def __init__(self, flavour: str, device: int | None) -> None:
        self._flavour, self._device = flavour, device
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._is_ready = False
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._output = collections.deque[str](maxlen=_LINES_KEPT)
        self._owner = os.getpid()
        atexit.register(self.stop)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self, folder: Path, warm_up: bool = False) -> None:
        """Start the process without waiting for it to be ready. It removes `folder` if this process dies."""
        with self._lock:
            _send(self._ensure_process(), {"folder": str(folder), "warm_up": warm_up})

    def ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        with self._lock:
            try:
                process = self._ensure_process()
                self._wait_until_ready(process)
                self._output.clear()
                _send(process, request)
                return self._reply(process, timeout)
            except BaseException:  # after Ctrl-C too, or this reply would answer the next request
                self.stop()
                raise

    def stop(self, wait: bool = True) -> None:
        """A process that has used the GPU takes about half a second to end."""
        process, self._process = self._process, None
        if process is not None and self._owner == os.getpid():
            process.kill()
            if wait:
                process.wait()
            else:
                threading.Thread(target=process.wait, daemon=True).start()
            with contextlib.suppress(OSError):
                assert process.stdin is not None
                process.stdin.close()

    def _ensure_process(self) -> subprocess.Popen[str]:
        if (process := self._process) is not None and process.poll() is None:
            return process
        environment = dict(os.environ)
        root = str(Path(__file__).parents[2])
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
        if self._device:
            visible = environment.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[self._device] if visible else str(self._device)
        try:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "onnxtrt.building.serve", self._flavour],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                text=True,
                errors="replace",
                # Out of the terminal's reach, so that Ctrl-C and a closed window are this process's to handle.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise ConversionError(f"cannot start the builder's process: {error}. Free some memory.") from error
        self._listener = threading.Thread(target=_listen, args=(process.stderr, self._output), daemon=True)
        self._listener.start()
        self._replies = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(process.stdout, self._replies), daemon=True).start()
        self._is_ready = False
        return process

    def _wait_until_ready(self, process: subprocess.Popen[str]) -> None:
        if self._is_ready:
            return
        try:
            failure = self._reply(process, timeout=300).get("failure")
        except WorkerLost as error:
            failure = f"{error} while starting. Set {VERBOSE_VARIABLE}=1 to see its output."
        if failure:
            raise ConversionError(failure)
        self._is_ready = True

    def _reply(self, process: subprocess.Popen[str], timeout: float) -> dict[str, Any]:
        try:
            line = self._replies.get(timeout=timeout)
        except queue.Empty:
            raise WorkerLost(f"the builder gave no answer in {timeout:.0f} s") from None
        if not line:
            status = process.wait()
            if status in _KILLED:
                raise WorkerLost("the builder's process was killed", killed=True)
            self._listener.join(timeout=5)
            ending = (
                f"signal {-status}" if status < 0 else f"status {status:#x}" if status > 255 else f"status {status}"
            )
            raise WorkerLost(f"the builder crashed ({ending})", output=" ".join("".join(self._output).split()))
        return json.loads(line)


def shared_worker(flavour: str, device: int | None, number: int = 0) -> Worker:
    return _worker_of(os.getpid(), flavour, device, number)


@functools.cache
def _worker_of(pid: int, flavour: str, device: int | None, number: int) -> Worker:
    """Keyed by process, because a forked child must not talk to its parent's worker."""
    return Worker(flavour, device)


def _send(process: subprocess.Popen[str], request: dict[str, Any]) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # a broken pipe, which is EINVAL on Windows. The missing reply says why.
        print(json.dumps(request), file=process.stdin, flush=True)


def _forward(stream: IO[str], replies: queue.SimpleQueue[str]) -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put("")


def _listen(stream: IO[str], lines: collections.deque[str]) -> None:
    with stream:
        for line in stream:
            lines.append(line)
            if os.environ.get(VERBOSE_VARIABLE):
                with contextlib.suppress(OSError, ValueError):  # the worker would block if nobody read on
                    sys.stderr.write(line)
