"""Hearing from the processes in which contenders are prepared and timed."""

import contextlib
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

Figures = dict[str, Any]
LATE = "not done in time"


def reply(process: Any, pipe: Connection, seconds: float) -> Figures:
    """What the process sends, or a "failure". One that is late is ended."""
    try:
        if pipe.poll(max(seconds, 0)):
            return pipe.recv()
    except EOFError:
        return {"failure": "its process ended"}
    process.kill()
    process.join()
    return {"failure": LATE}


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    """Leaves the block at this time of `time.monotonic`, as Ctrl-C would, so that the work done so far is kept."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        signal.alarm(max(round(deadline - time.monotonic()), 1))
        yield
    signal.alarm(0)
