"""The process around a command: its signals, its messages, and its exit status."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from costmodel.support.compilations import keep_compilations
from costmodel.support.errors import CostModelError, log, printable
from costmodel.support.imports import when_imported

_OBJECTS_BETWEEN_COLLECTIONS = 300_000
_USER_ERROR = 2
_ENDED_BY_SIGNAL = 128
"""Shells report this plus the signal's number."""
_SIGPIPE = 13


class _MessageHandler(logging.Handler):
    """Prints the package's log on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def run(command: Callable[[], object]) -> None:
    """Run a command. After Ctrl-C or a request to end, it unwinds, and then the process ends at once.

    Python's own shutdown would crash under a thread on which XLA still compiles, or wait for one that never started.
    """
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        _set_up()
        _run_reporting_errors(command)
    finally:
        if received:
            os._exit(_ENDED_BY_SIGNAL + received[0])


def _set_up() -> None:
    # Importing JAX makes objects that all stay, and looking for cycles among them is a fifth of a short command.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    when_imported("jax", lambda _: gc.freeze())
    atexit.register(gc.freeze)
    keep_compilations()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a name's letters still gets the result
        sys.stdout.reconfigure(errors="backslashreplace")
    log.handlers = [_MessageHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)


def _run_reporting_errors(command: Callable[[], object]) -> None:
    try:
        try:
            command()
        finally:
            sys.stdout.flush()
    except CostModelError as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory. Free some, or keep the features on disk with `costmodel dataset`.")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush it again at its exit
        if isinstance(error, BrokenPipeError):
            sys.exit(_ENDED_BY_SIGNAL + _SIGPIPE)
        where = printable(str(error.filename or "the output"))
        _fail(f"{where}: {error.strerror or error}. Check the path and the free space.")


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(_USER_ERROR)
