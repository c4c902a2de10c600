from pathlib import Path
from typing import Annotated, Any

import typer

import costmodel
from costmodel.cli.common import options
from costmodel.cli.common.output import emit, say


@options.reads_logs
def command(
    logs: options.Logs = None,
    *,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="MODEL", help="Where to write the model.")],
    config: Annotated[str, typer.Option(metavar="NAME|FILE", help="A shipped recipe or a TOML file.")] = "default",
    seed: options.Seed = 0,
    init: Annotated[str | None, typer.Option(metavar="MODEL", help="Go on from this model.")] = None,
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Time between checkpoints.")] = 30.0,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT|auto", help="Train with other processes, which meet at process 0.")
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="How many processes train together.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="This one's number, from 0.")] = None,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Train a model on measured records. Run it again to resume."""
    leads = True
    if coordinator or processes or process_id is not None:
        from costmodel.training.devices import join

        leads = join(coordinator or "", processes, process_id)
    settings: dict[str, Any] = {"config": config, "seed": seed, "init": init, "checkpoint_seconds": checkpoint_seconds}
    info = costmodel.train(logs, output=output, **settings, **reading).info
    if not leads:
        return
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
