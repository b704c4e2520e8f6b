"""Showing which step a conversion has reached."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from onnxtrt.core.quiet import VERBOSE_VARIABLE
from onnxtrt.report.wording import printable


@contextlib.contextmanager
def progress(first_step: str) -> Iterator[Callable[[str], None]]:
    """Yield a function to tell each step to.

    It logs with ONNXTRT_VERBOSE, shows one passing line on a terminal or in a notebook, and is otherwise silent.
    """
    start = time.monotonic()

    def line(step: str) -> str:
        return f"[{time.monotonic() - start:6.1f} s] {printable(step)}"

    if os.environ.get(VERBOSE_VARIABLE):
        yield lambda step: print(line(step), file=sys.stderr)
    elif "ipykernel" in sys.modules:
        from IPython.display import display

        handle = display({"text/plain": line(first_step)}, raw=True, display_id=True)
        try:
            yield lambda step: handle.update({"text/plain": line(step)}, raw=True)
        finally:
            handle.update({"text/plain": ""}, raw=True)
    elif sys.stderr is not None and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as spinner:
            task = spinner.add_task(printable(first_step))
            yield lambda step: spinner.update(task, description=printable(step), refresh=True)
    else:
        yield lambda step: None
