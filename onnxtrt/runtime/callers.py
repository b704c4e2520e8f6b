"""Which threads call converted models."""

import math
import threading
import time

import torch

_ALONE_SECONDS = 1.0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()  # unlike a thread's number, it is never given to a later thread
        self.has_context = False


class Callers:
    """Before work on the GPU, a thread calls `change` if it is not the `last`."""

    def __init__(self) -> None:
        self.current, self._changed = _Thread(), -math.inf
        self.last: object = None

    def change(self) -> None:
        if self.last is not None:
            self._changed = time.monotonic()
        self.last = self.current.token
        if not self.current.has_context and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().query()  # the driver has no context in a thread until CUDA's runtime is used
            self.current.has_context = True

    def is_alone(self) -> bool:
        """Whether it is safe to capture a graph. During a capture, `torch.cuda.synchronize()` fails in any thread."""
        return time.monotonic() - self._changed >= _ALONE_SECONDS


callers = Callers()
