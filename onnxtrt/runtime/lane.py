"""All that one call needs for itself. An executor with several lanes can run as many calls at once."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch

from onnxtrt.runtime.launcher import Shapes, launchers_for
from onnxtrt.runtime.padded import PaddedCall
from onnxtrt.runtime.runner import SegmentRunner

if TYPE_CHECKING:
    from onnxtrt.runtime.cuda_graph import Recorder
    from onnxtrt.runtime.driver import DriverCalls
    from onnxtrt.runtime.replay import Replay

_POLLS, _POLL_SECONDS = 20, 1e-4


class Lane:
    """Runners with their own contexts and scratch memory, and the graphs captured on them. Hold `lock` to use it.

    `is_small` says that the model's calls are too short to be worth letting other threads run meanwhile.
    `replays` serve whole calls, by how they are padded or else by the shapes of their inputs.
    """

    _stream: torch.cuda.Stream | None = None
    stream_handle = 0

    def __init__(
        self, runners: Sequence[SegmentRunner], outputs: Collection[str], device: torch.device, is_small: bool
    ) -> None:
        self.device, self.runners, self._is_small = device, runners, is_small
        self.lock, self.is_warming_up = threading.Lock(), True
        self.replays: dict[PaddedCall | Shapes, Replay] = {}
        # A graph's kernels would run at once in spite of this variable.
        self.may_capture = device.type == "cuda" and os.environ.get("CUDA_LAUNCH_BLOCKING", "0") == "0"
        groups = [list(group) for _, group in itertools.groupby(runners, lambda runner: runner.capturable)]
        self.launchers = launchers_for(groups, outputs, weakref.proxy(self))
        if device.type == "cuda":
            self.change_stream()

    @functools.cached_property
    def recorder(self) -> Recorder:
        from onnxtrt.runtime.cuda_graph import Recorder  # it loads the CUDA driver's bindings

        return Recorder(self.device, any(runner.uses_cublas for runner in self.runners))

    @functools.cached_property
    def driver(self) -> DriverCalls:
        from onnxtrt.runtime.driver import driver_calls

        return driver_calls(self._is_small)

    def wait_for_lock(self) -> None:
        """Poll at first: a thread that sleeps on the lock is handed it after every call, which costs more than one."""
        for _ in range(_POLLS):
            time.sleep(_POLL_SECONDS)
            if self.lock.acquire(False):
                return
        self.lock.acquire()

    def change_stream(self) -> None:
        """Buffers and scratch memory are shared between calls, so the new stream waits for the last."""
        if torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream(self.device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        self._stream, self.stream_handle = stream, stream.cuda_stream

    def __del__(self) -> None:
        if self._stream is not None:  # its memory must not be reused while a call still runs
            with contextlib.suppress(Exception):
                self._stream.synchronize()
