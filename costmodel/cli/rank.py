from typing import Annotated, Any

import typer

from costmodel.cli.common import options
from costmodel.cli.common.output import PREDICTED, emit, predicted, say, table
from costmodel.datasets.labels import labeller


@options.reads_logs
def command(
    model: options.ModelFile = None,
    logs: options.Logs = None,
    top: Annotated[int, typer.Option(min=1, help="Rows a task in the table; --json gives every record.")] = 5,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Score and rank schedules, without reading their measured times."""
    from costmodel.api.rank import ranked

    rows = ranked(*options.model_and_logs(model, logs), **reading)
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
        own.sort(key=lambda row: row["rank"])
        timed = "predicted_ms" in own[0]
        shown = [[*(row[name] for name in columns), *[predicted(row)] * timed] for row in own]
        table(columns + [PREDICTED] * timed, shown)
