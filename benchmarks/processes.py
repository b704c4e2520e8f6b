"""Hearing from the processes in which contenders are prepared and timed."""

from multiprocessing.connection import Connection
from typing import Any

Figures = dict[str, Any]


def reply(process: Any, pipe: Connection, seconds: float) -> Figures:
    """What the process sends, or a "failure". One that is late is ended."""
    try:
        if pipe.poll(max(seconds, 0)):
            return pipe.recv()
    except EOFError:
        return {"failure": "its process ended"}
    process.kill()
    process.join()
    return {"failure": "not done in time"}
