from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import costmodel
from costmodel.cli.common import options
from costmodel.cli.common.output import emit, say, table
from costmodel.datasets.labels import labeller

_COLUMNS = ("records", "pairwise", "top1", "top5", "kendall_tau", "recall@5")
_OF_TABLES = ("records", "pairwise", "close", "top1", "top5", "picked5")


@options.reads_logs
def command(
    model: options.ModelFile = None,
    logs: options.Logs = None,
    network: Annotated[
        list[Path] | None, typer.Option(metavar="TASK.pkl", help="Add this network's weighted score; may be repeated.")
    ] = None,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Judge a model's ranking against measured times."""
    result = costmodel.evaluate(*options.model_and_logs(model, logs), network=network, **reading)
    emit(result) if json else show(result, labeller([*(reading["tasks"] or ()), *(network or ())]))


def show(result: dict[str, Any], label: Callable[[str], str]) -> None:
    columns = _OF_TABLES if "close" in result else _COLUMNS
    rows = [[label(row["workload_key"]), *(row[name] for name in columns)] for row in result["by_task"]]
    table(["task", *columns], [*rows, [f"mean of {result['tasks']} tasks", *(result[name] for name in columns)]])
    for name, own in result.get("networks", {}).items():
        say(f"{name}, over {own['tasks']} tasks: top-1 {own['top1']:.3f}, top-5 {own['top5']:.3f}")
    for name, title in (("tenset", "TenSet's score, the networks' mean"), ("tlp", "TLP's score, pooled")):
        if name in result:
            say(f"{title}: " + ", ".join(f"top-{k[3:]} {value:.3f}" for k, value in result[name].items()))
