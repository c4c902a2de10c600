from typing import Annotated, Any

import typer

from costmodel.cli.common import options
from costmodel.cli.common.output import emit, say, table
from costmodel.datasets.labels import labeller


@options.reads_logs
def command(
    model: options.ModelFile,
    logs: options.Logs = None,
    top: Annotated[int, typer.Option(min=1, help="Rows a task in the table; --json gives every record.")] = 5,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Score and rank schedules, without reading their measured times."""
    from costmodel.api.rank import ranked

    rows = ranked(model, logs, **reading)
    if json:
        for row in rows:
            emit(row)
        return
    best: dict[tuple[str, str], list[dict]] = {}
    for row in rows:
        if row["rank"] <= top:
            best.setdefault((row["task"], row["file"]), []).append(row)
    label = labeller(reading["tasks"])
    for (task, file), own in best.items():
        columns = [name for name in ("rank", "line", "score", "uncertainty") if name in own[0]]
        say(f"{label(task)}\n{file}")
        table(columns, [[row[name] for name in columns] for row in sorted(own, key=lambda row: row["rank"])])
