from pathlib import Path
from typing import Annotated

import typer

import costmodel
from costmodel.cli.common import options
from costmodel.cli.common.output import emit, say


def command(
    logs: options.Logs = None,
    *,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FOLDER", help="The data set; a rerun updates it.")],
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", help="Feature sets; by default those that it has, and for a new one analytic."),
    ] = None,
    buffers: options.Buffers = None,
    cache_line: options.CacheLine = None,
    prune: Annotated[bool, typer.Option("--prune", help="Drop the logs that this command does not name.")] = False,
    tasks: options.Tasks = None,
    workloads: options.Workloads = None,
    lists: options.Lists = None,
    hardware: options.Machine = None,
    strict: options.Strict = False,
    ray: options.Ray = None,
    plugins: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Featurise logs once, into a data set that train, rank and eval stream from."""
    arguments = {name: value for name, value in locals().items() if name != "json"}
    found = costmodel.build_dataset(**arguments)
    if json:
        emit(found)
    else:
        say(
            f"{output}: {found['records']:,} records of {found['logs']:,} logs, with {' + '.join(found['sets'])}, in "
            f"{found['bytes'] / 1e6:,.1f} MB. Featurised now: {found['featurised']:,}; removed: {found['removed']}."
        )
