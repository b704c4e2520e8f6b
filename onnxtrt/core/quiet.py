"""Hiding what libraries print while they work, unless ONNXTRT_VERBOSE is set."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator

VERBOSE_VARIABLE = "ONNXTRT_VERBOSE"


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences warnings and log records, for the whole process, while the block runs."""
    if os.environ.get(VERBOSE_VARIABLE):
        yield
        return
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
