"""The command line. Each command is a module that parses, calls `costmodel.api` and prints.

The API loads only when a command runs, so that `--help` does not import JAX.
"""

import importlib
from typing import Annotated

import typer

from costmodel import __version__
from costmodel.cli.common import process
from costmodel.cli.common.commands import Command, FeaturisingCommand

_COMMANDS = (
    "demo", "features", "dataset", "train", "rank", "eval", "show",
    "explain", "estimate", "tune", "collect", "time", "experiment", "tiling",
)  # fmt: skip
_FEATURISING = ("features", "dataset", "train", "rank", "eval")

app = typer.Typer(
    help="A differentiable cost model for tensor programs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in _COMMANDS:
    _command = importlib.import_module(f"costmodel.cli.{_name}").command
    _summary = _command.__doc__.partition("\n")[0]
    app.command(_name, cls=FeaturisingCommand if _name in _FEATURISING else Command, short_help=_summary)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"costmodel {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line."""
    process.run(lambda: app(prog_name="costmodel"))
