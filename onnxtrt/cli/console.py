"""What a command shows and how it ends: progress, one-line errors and exit statuses."""

from __future__ import annotations

import argparse
import contextlib
import errno
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence

from onnxtrt.cli.flags import Parser
from onnxtrt.core.quiet import VERBOSE_VARIABLE, quiet
from onnxtrt.errors import AccuracyError, InputError, OnnxTrtError

GOOD, INACCURATE, BAD_INPUT, CANNOT_BUILD = range(4)
# What `kill` and a closing terminal send. Windows has SIGBREAK in place of SIGHUP.
_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def run(parser: Parser, argv: Sequence[str] | None, job: Callable[[argparse.Namespace], int]) -> int:
    """Do the job, and turn whatever goes wrong into a message and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    flags = None
    try:
        flags = parser.read(argv)
        if flags.verbose:
            os.environ[VERBOSE_VARIABLE] = "1"
        with _kill_as_interrupt(), quiet():
            return job(flags)
    except KeyboardInterrupt as stop:
        _complain(parser, "interrupted.")
        return _status_after(stop)
    except InputError as error:
        _complain(parser, str(error))
        return BAD_INPUT
    except OnnxTrtError as error:
        if flags is not None:
            _leave_report(parser, flags, error)
        _complain(parser, *str(error).splitlines())
        return INACCURATE if isinstance(error, AccuracyError) else CANNOT_BUILD
    except MemoryError:
        _complain(parser, "out of memory. Use smaller shapes, or a machine with more memory.")
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.EIO and isinstance(error.__context__, KeyboardInterrupt):
            return _status_after(error.__context__)  # the progress line could not be erased from a closed terminal
        if flags is not None and flags.verbose:
            traceback.print_exc()
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        _complain(parser, f"unexpected {cause}. Run again with --verbose, and report this as a bug in onnxtrt.")
    return CANNOT_BUILD


def show(text: object) -> None:
    """Print as harmless text. A reader that has gone away, such as `head`, is no failure."""
    try:
        print(*map(printable, str(text).split("\n")), sep="\n", flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # the latter is Windows' broken pipe
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def note(line: str) -> None:
    print(f"note: {printable(line)}", file=sys.stderr)


def printable(text: object) -> str:
    from onnxtrt.report import wording

    return wording.printable(text)


def progress(first_step: str) -> contextlib.AbstractContextManager[Callable[[str], None]]:
    from onnxtrt.report import progress  # imports onnx, which `--help` does without

    return progress.progress(first_step)


def _status_after(stop: KeyboardInterrupt) -> int:
    return 128 + next((number for number in _ENDINGS if number in stop.args), signal.SIGINT)


def _complain(parser: Parser, *lines: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed
        print(f"{parser.prog}: error: " + "\n".join(map(printable, lines)), file=sys.stderr)


def _leave_report(parser: Parser, flags: argparse.Namespace, error: OnnxTrtError) -> None:
    from onnxtrt.report import Report

    report = error.report or Report(flags.models[0].name)
    if isinstance(error, AccuracyError):
        show(report)
    report.failure = report.failure or str(error)
    if flags.report is not None:
        try:
            report.save(flags.report)
        except InputError as problem:
            _complain(parser, str(problem))


@contextlib.contextmanager
def _kill_as_interrupt() -> Iterator[None]:
    """So that drafts and workers are cleaned up after `kill` or a closed terminal, as they are after Ctrl-C."""

    def interrupt(number: int, _: object) -> None:
        for each in previous:  # a closing terminal sends two, and the second would cut the cleaning short
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt(number)

    previous = {number: signal.getsignal(number) for number in _ENDINGS}
    for number, handler in previous.items():
        if handler is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
