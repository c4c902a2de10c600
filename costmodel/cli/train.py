from pathlib import Path
from typing import Annotated

import typer

from costmodel.cli import options
from costmodel.cli.output import emit, say


def command(
    logs: options.Logs = None,
    *,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="MODEL", help="Where to write the model.")],
    config: Annotated[str, typer.Option(metavar="NAME|FILE", help="A shipped recipe or a TOML file.")] = "default",
    seed: options.Seed = 0,
    init: Annotated[str | None, typer.Option(metavar="MODEL", help="Go on from this model.")] = None,
    tasks: options.Tasks = None,
    workloads: options.Workloads = None,
    lists: options.Lists = None,
    hardware: options.Machine = None,
    same_machine: options.SameMachine = False,
    strict: options.Strict = False,
    json: options.Json = False,
) -> None:
    """Train a model on measured records."""
    from costmodel.api.train import train

    info = train(logs, output=output, config=config, seed=seed, init=init, **options.reading(locals())).info
    figures = [
        max(found)
        for curve in info["curves"]
        if (found := [c["validation"] for c in curve if c["validation"] is not None])
    ]
    validation = sum(figures) / len(figures) if figures else None
    if json:
        emit(
            {
                "model": str(output),
                "records": info["records"],
                "tasks": info["tasks"],
                "validation_pairwise": validation,
            }
        )
    else:
        note = "" if validation is None else f"; validation pairwise {validation:.3f}"
        say(f"Wrote {output}: trained on {info['records']} records of {info['tasks']} tasks{note}.")
