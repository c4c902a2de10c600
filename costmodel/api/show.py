"""`costmodel show`."""

import math
from pathlib import Path
from typing import Any, Unpack

from costmodel.api.work_folders import describe_record
from costmodel.datasets.logs.featurizing import featurize_schedules
from costmodel.datasets.logs.paths import Paths, find_logs, is_dataset, is_work_folder, listed
from costmodel.datasets.logs.records import record_at, schedule_of
from costmodel.datasets.logs.sources import Reading
from costmodel.datasets.summaries import describe_task, summarise_logs
from costmodel.errors import CostModelError
from costmodel.features.extract import features_named
from costmodel.formats.catalog import Catalog
from costmodel.formats.tasks import read_tasks
from costmodel.hardware.origin import Origin
from costmodel.lowering.lower import nest_of
from costmodel.lowering.tabulation.limits import exceeded


def describe(
    paths: Paths, line: int | None = None, sets: Any = "ansor", **reading: Unpack[Reading]
) -> list[dict[str, Any]]:
    """A dict for each task of a task file, or for each task of some logs; with `line`, one for that record."""
    given = listed(paths)
    task_files = [path for path in given if Path(path).suffix.lower() in (".pkl", ".pickle")]
    described = [describe_task(task) for path in task_files for task in read_tasks(path)]
    others = [path for path in given if path not in task_files]
    logs = find_logs(others, reading.get("lists")) if others or reading.get("lists") or not task_files else []
    for path in filter(is_dataset, logs):
        raise CostModelError(f"{Path(path).parent}: a data set holds features, and no schedules. Name its logs.")
    if line is None:
        return described + summarise_logs(logs, reading.get("strict", False), reading.get("same_machine", False))
    if len(logs) != 1:
        raise CostModelError(f"--line picks a record of one log, and {len(logs)} were given. Name one log file.")
    if is_work_folder(logs[0]):
        return [describe_record(Path(logs[0]).parent, line)]
    return [_one(logs[0], line, sets, reading)]


def _one(log: str, line: int, sets: Any, reading: Reading) -> dict[str, Any]:
    record, features = record_at(log, line), features_named(sets)
    schedule = schedule_of(log, record, Catalog(listed(reading.get("tasks")), listed(reading.get("workloads"))))
    hardware = Origin.of(log, reading.get("hardware")).machine(record.target)
    rows = featurize_schedules(features, [schedule], [record.time], hardware).rows
    blocks = dict.fromkeys(block for block, _ in nest_of(schedule).stores())
    stores = [tensor.name for block in blocks for tensor in block.stage.op.outputs]
    return {
        "file": log,
        "line": line,
        "workload_key": record.key,
        "time_ms": None if math.isnan(record.time) else record.time * 1e3,
        "over_limits": exceeded(nest_of(schedule), record.target),
        "knobs": {knob.name: value for knob, value in zip(schedule.sketch.knobs, schedule.knobs)},
        "nest": str(schedule),
        "python": schedule.python(),
        "te": schedule.python("te"),
        "stores": [
            {"name": name, "features": dict(zip(features.names, row.tolist()))} for name, row in zip(stores, rows)
        ],
    }
