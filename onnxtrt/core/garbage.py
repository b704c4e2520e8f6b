"""Keeping Python's garbage collector from walking every object of every imported library, again and again."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_FROZEN_AT_START = 1000  # some releases of Python freeze a few hundred objects themselves


@contextlib.contextmanager
def older_objects_frozen() -> Iterator[None]:
    """For work that sets off many full collections, as tracing and large imports do."""
    if gc.get_freeze_count() > _FROZEN_AT_START:  # the program has frozen objects of its own, which must stay so
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
