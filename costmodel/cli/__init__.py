"""The command line. Each command is a module that parses, calls `costmodel.api` and prints.

Commands import the API inside their function, so that `--help` does not import JAX.
"""

import contextlib
import importlib
import io
import logging
import os
import sys

import typer

from costmodel.cli.output import printable
from costmodel.errors import CostModelError, log

_COMMANDS = [
    "demo",
    "features",
    "dataset",
    "train",
    "rank",
    "eval",
    "show",
    "explain",
    "tune",
    "collect",
    "experiment",
    "tiling",
]

app = typer.Typer(
    help="A differentiable cost model for tensor-program schedules.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in _COMMANDS:
    app.command(_name)(importlib.import_module(f"costmodel.cli.{_name}").command)


@app.callback()
def _options() -> None:
    pass


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def _cache_compilations() -> None:
    """Keep XLA's output between runs. This goes through the environment, so the user's own settings win."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(root, "costmodel", "xla")
    with contextlib.suppress(OSError):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def main() -> None:
    _cache_compilations()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a name's letters still gets the result
        sys.stdout.reconfigure(errors="backslashreplace")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO)
    try:
        try:
            app(prog_name="costmodel")
        finally:
            sys.stdout.flush()
    except CostModelError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print(
            "error: out of memory. Free some, or keep the features on disk with `costmodel dataset`.", file=sys.stderr
        )
        sys.exit(2)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(141)
        where = printable(str(error.filename or "the output"))
        print(f"error: {where}: {error.strerror or error}. Check the path and the free space.", file=sys.stderr)
        sys.exit(2)
