"""Which threads call converted models, and the turns that they take."""

import math
import threading
import time

import torch

_ALONE_SECONDS = 1.0
# A turn lasts as long as Python lets a thread keep its global lock.
_TURN_SECONDS, _GLANCE_SECONDS = 5e-3, 3e-4


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()  # unlike a thread's number, it is never given to a later thread
        self.has_context = False


class Callers:
    """Before work on the GPU, a thread calls `change` if it is not the `last`, and then sets `called` to the time."""

    def __init__(self) -> None:
        self.current, self._queue = _Thread(), threading.Lock()
        self.last: object = None
        self.called = self._changed = self._no_turns_until = -math.inf

    def change(self, take_turns: bool) -> None:
        if take_turns:
            with self._queue:
                self._wait_for_turn()
                self._take_over()
        else:
            self._take_over()
        if not self.current.has_context and torch.cuda.is_initialized():
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream().query()  # the driver has no context in a thread until the runtime is used
            self.current.has_context = True

    def is_alone(self) -> bool:
        """Whether it is safe to capture a graph. During a capture, `torch.cuda.synchronize()` fails in any thread."""
        return time.perf_counter() - self._changed >= _ALONE_SECONDS

    def _wait_for_turn(self) -> None:
        """Let a thread that is calling in a tight loop go on for a while.

        PyTorch releases Python's global lock whenever a tensor is freed. If other threads wait for that lock, it
        changes hands in every call, which takes longer than a brief call itself. Threads that sleep here do not.
        """
        now, called = time.perf_counter(), self.called
        if now - called > _TURN_SECONDS or now < self._no_turns_until:
            return
        time.sleep(_GLANCE_SECONDS)
        if self.called == called:  # there is no such loop, so waiting would only add to the time of each call
            self._no_turns_until = time.perf_counter() + _TURN_SECONDS
        else:
            time.sleep(_TURN_SECONDS)

    def _take_over(self) -> None:
        self.called = time.perf_counter()
        if self.last is not None:
            self._changed = self.called
        self.last = self.current.token


callers = Callers()
