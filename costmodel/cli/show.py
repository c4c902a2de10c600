from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import costmodel
from costmodel.cli.common import options
from costmodel.cli.common.output import emit, say, table
from costmodel.datasets.labels import labeller

_FLAGS = ("simple_access", "strictly_inlineable", "needs_multi_level_tiling", "output")


class StepsApi(StrEnum):
    python = "python"
    te = "te"


@options.reads_logs
def command(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="FILES...", help="Task files (.pkl), logs or folders.")
    ] = None,
    line: Annotated[int | None, typer.Option(min=1, help="Show the record on this line of the log.")] = None,
    steps: Annotated[
        StepsApi | None, typer.Option(help="With --line: print only the steps, for this package or for TVM's te.")
    ] = None,
    sets: options.Sets = None,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Show a task file's graphs, a log's tasks, or one record's loop nest and features."""
    items = costmodel.describe(paths, line, sets or "ansor", **reading)
    label = labeller(
        [*(reading["tasks"] or ()), *(path for path in paths or () if path.suffix.lower() in (".pkl", ".pickle"))]
    )
    for item in items:
        if json:
            emit(item)
        elif "graph" in item:
            _task(item, label(item["workload_key"]))
        elif "nest" in item:
            say(item[steps.value]) if steps else _record(item, label(item["workload_key"]))
    summaries = [item for item in items if "records" in item]
    if summaries and not json:
        counts = ("records", "measured", "unmeasured", "best_ms", "line")
        failures = [
            ", ".join(f"{count} {name}" for name, count in item["errors"].items()) or None for item in summaries
        ]
        rows = [
            [label(item["workload_key"]), *(item[name] for name in counts), failed]
            for item, failed in zip(summaries, failures)
        ]
        table(["task", *counts, "failures"], rows)


def _task(task: dict[str, Any], label: str) -> None:
    say(f"{label}\n{task['workload_key']} on {task['target']}\nweight {task['weight']:g}, {task['flop_ct']:,} FLOPs\n")
    say("\n".join(f"  {line[:400]}{'...' * (len(line) > 400)}" for line in task["graph"].splitlines()))
    rows = [
        [
            n,
            op["name"],
            ", ".join(flag.replace("_", " ") for flag in _FLAGS if op[flag]),
            " ".join(map(str, op["elementwise_match"])),
        ]
        for n, op in enumerate(task["ops"])
    ]
    table(["stage", "operation", "analysis", "matches elementwise"], rows)


def _record(record: dict[str, Any], label: str) -> None:
    time = "not measured" if record["time_ms"] is None else f"{record['time_ms']:.4g} ms"
    say(f"{label}: {time}\n\n{record['nest']}\n")
    for limit in record["over_limits"]:
        say(f"invalid: {limit}")
    stores = record["stores"]
    rows = [
        [name, *(store["features"][name] for store in stores)] for name in (stores[0]["features"] if stores else ())
    ]
    table(
        ["feature", *(store["name"] for store in stores)],
        [row for row in rows if any(row[1:])],
        "Features that are not zero",
    )
