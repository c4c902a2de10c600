"""`costmodel show`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from costmodel.api.paths import Paths, find_logs, is_dataset, is_work_folder, listed
from costmodel.api.sources import Reading
from costmodel.errors import CostModelError
from costmodel.errors import log as logger
from costmodel.files import PathLike
from costmodel.formats.catalog import Catalog
from costmodel.formats.log import ERRORS, Record, lines_of, parse_record, read_log
from costmodel.formats.tasks import Task, read_tasks
from costmodel.formats.work_folder import FAILED, RECORDS, file_of, outcomes, seconds
from costmodel.graph.workloads.keys import canonical
from costmodel.hardware.origin import Origin
from costmodel.lowering.lower import nest_of
from costmodel.lowering.tabulation.limits import exceeded
from costmodel.schedule.sketch import Schedule


def read_schedule(log: PathLike, line: int, tasks: Any = None, workloads: Paths = None) -> Schedule:
    """The schedule on one line of a log, counted from 1. Its sketch has every split length and unroll depth open."""
    return _schedule(log, _record(log, line), Catalog(listed(tasks), listed(workloads)))


def check_ansor(log: PathLike) -> None:
    if is_work_folder(log) or file_of(log, RECORDS).exists():
        raise CostModelError(
            f"{log}: a MetaSchedule work folder holds TVM's traces, and no sketches. Give an Ansor log, or print a "
            "record with `costmodel show --line`."
        )


def _record(log: PathLike, line: int) -> Record:
    check_ansor(log)
    text = next((text for number, text in lines_of(log) if number == line), None)
    if text is None:
        raise CostModelError(
            f"{log}:{line}: there is no record on this line. Lines count from 1, as `rank` prints them."
        )
    try:
        return parse_record(text, line)
    except CostModelError as error:
        raise CostModelError(f"{log}:{line}: {error}.") from error


def _schedule(log: PathLike, record: Record, catalog: Catalog) -> Schedule:
    try:
        schedule = catalog.schedule(record)
        nest_of(schedule)  # lowering finds what the steps alone do not
    except CostModelError as error:
        raise CostModelError(f"{log}:{record.line}: {error}") from error
    return schedule


def describe(
    paths: Paths, line: int | None = None, sets: Any = "ansor", **reading: Unpack[Reading]
) -> list[dict[str, Any]]:
    """A dict for each task of a task file, or for each task of some logs; with `line`, one for that record."""
    given = listed(paths)
    task_files = [path for path in given if Path(path).suffix.lower() in (".pkl", ".pickle")]
    described = [_task(task) for path in task_files for task in read_tasks(path)]
    others = [path for path in given if path not in task_files]
    logs = find_logs(others, reading.get("lists")) if others or reading.get("lists") or not task_files else []
    for path in filter(is_dataset, logs):
        raise CostModelError(f"{Path(path).parent}: a data set holds features, and no schedules. Name its logs.")
    if line is None:
        return described + _summaries(logs, reading.get("strict", False), reading.get("same_machine", False))
    if len(logs) != 1:
        raise CostModelError(f"--line picks a record of one log, and {len(logs)} were given. Name one log file.")
    if is_work_folder(logs[0]):
        from costmodel.tvm.meta_schedule.datasets import describe_record

        return [describe_record(Path(logs[0]).parent, line)]
    return [_one(logs[0], line, sets, reading)]


def _task(task: Task) -> dict[str, Any]:
    graph = task.graph
    analysis, ops = graph.analysis, graph.ops
    return {
        "workload_key": task.key,
        "target": task.target.text,
        "weight": task.weight,
        "flop_ct": graph.flops,
        "graph": str(graph),
        "ops": [
            {
                "name": op.name,
                "simple_access": analysis.is_simple_access(op),
                "strictly_inlineable": analysis.is_strictly_inlineable(op),
                "needs_multi_level_tiling": analysis.needs_multi_level_tiling(op),
                "output": analysis.is_output(op),
                "elementwise_match": [
                    n for n, other in enumerate(ops) if other is not op and analysis.elementwise_match(op, other)
                ],
                "common_outer_iterators": [analysis.common_outer_iterators(op, other) for other in ops],
            }
            for op in ops
        ],
    }


class _Outcome(NamedTuple):
    key: str
    target: str
    time: float
    error: int
    line: int


def _outcomes(path: str, strict: bool, skip: Callable[[str], None]) -> Iterator[_Outcome]:
    def refuse(fault: str) -> None:
        raise CostModelError(fault)

    if not is_work_folder(path):
        yield from (_Outcome(r.key, r.target.text, r.time, r.error, r.line) for r in read_log(path, strict, skip))
        return
    for line, key, target, costs in outcomes(Path(path).parent, refuse if strict else skip):
        yield _Outcome(key, target, seconds(costs), (len(ERRORS) - 1) * any(cost >= FAILED for cost in costs), line)


def _summaries(logs: list[str], strict: bool, same_machine: bool) -> list[dict[str, Any]]:
    tasks: dict[tuple[str, str, str], dict[str, Any]] = {}
    for path in logs:
        folder, empty = "" if same_machine else str(Path(path).absolute().parent), True
        faults: list[str] = []
        for record in _outcomes(path, strict, faults.append):
            key, target, empty = canonical(record.key), record.target, False
            if (key, target, folder) not in tasks:
                counts = {"records": 0, "measured": 0, "unmeasured": 0, "failed": 0, "errors": Counter()}
                tasks[key, target, folder] = {
                    "workload_key": record.key,
                    "target": target,
                    **counts,
                    "best_ms": None,
                    "file": path,
                    "line": None,
                }
            task = tasks[key, target, folder]
            task["records"] += 1
            task["failed" if record.error else "unmeasured" if math.isnan(record.time) else "measured"] += 1
            if record.error:
                task["errors"][ERRORS[record.error if 0 < record.error < len(ERRORS) else -1]] += 1
            elif record.time * 1e3 < (task["best_ms"] or math.inf):
                task |= {"best_ms": record.time * 1e3, "file": path, "line": record.line}
        if empty and not tasks and path == logs[-1]:
            usual = f"{path}: holds no records. Give an Ansor log, or a task file that ends in .pkl."
            raise CostModelError(
                next((fault for fault in faults if "AutoTVM" in fault), usual).replace("skipped: ", "")
            )
        for fault in faults:
            logger.warning(fault)
    return [task | {"errors": dict(task["errors"])} for task in tasks.values()]


def _one(log: str, line: int, sets: Any, reading: Reading) -> dict[str, Any]:
    from costmodel.features.extract import features_named
    from costmodel.training.featurizing import featurize_schedules

    record, features = _record(log, line), features_named(sets)
    schedule = _schedule(log, record, Catalog(listed(reading.get("tasks")), listed(reading.get("workloads"))))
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
