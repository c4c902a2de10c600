"""Scoring records, ranking them, and judging scores against measured times."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from costmodel.datasets.dataset import Dataset
from costmodel.datasets.logs.problems import report_unusable
from costmodel.errors import CostModelError, log
from costmodel.formats.tasks import Task
from costmodel.graph.workloads.keys import canonical
from costmodel.model.model import Model
from costmodel.model.provenance import kind_of, task_digest
from costmodel.training import metrics

_ROWS = 8192


def scored(model: Model, chunks: Iterable[Dataset]) -> tuple[Dataset, np.ndarray]:
    """The records, without their features, and their scores `[record, member]`."""
    parts, scores = [], []
    for data in chunks:
        for kind in {kind_of(task.target) for task in data.tasks}:
            model.provenance.check(kind)
        scores.append(metrics.member_scores(model, data))
        parts.append(replace(data, rows=np.zeros((0, 0), np.float32)))
    return Dataset.join(parts), np.concatenate(scores)


def ranking(data: Dataset, members: np.ndarray) -> Iterator[dict[str, Any]]:
    """A row for each record, as `rank` returns them."""
    scores, places, spread = members.mean(1), np.zeros(len(data), int), np.zeros(len(data), np.float32)
    for _, own in data.by_task():
        places[own[np.argsort(-scores[own], kind="stable")]] = np.arange(1, len(own) + 1)
        offsets = np.nan_to_num(members[own]).sum(0) / max(np.isfinite(scores[own]).sum(), 1)
        spread[own] = (members[own] - offsets).std(1)  # a rank loss leaves each member an arbitrary offset in each task
    columns = {name: data.records[name] for name in ("file", "line", "task")} | {"score": scores, "rank": places}
    columns |= {"uncertainty": spread} if members.shape[1] > 1 else {}
    for start in range(0, len(data), _ROWS):
        for values in zip(*(column[start : start + _ROWS].tolist() for column in columns.values())):
            row: Any = {name: None if value != value else value for name, value in zip(columns, values)}
            yield row | {"file": data.files[row["file"]], "task": data.tasks[row["task"]].key}


def judged(data: Dataset, scores: np.ndarray, networks: dict[str, list[Task]], trained: set[str]) -> dict[str, Any]:
    """What `evaluate` returns. `trained` holds the digests of the tasks that the scorer has seen."""
    report_unusable(data)
    result, tasks = metrics.summarise(data, scores), {task_digest(task.key, task.target) for task in data.tasks}
    if skipped := len(result["skipped"]):
        log.warning(f"{skipped} tasks skipped: under {metrics.MIN_RECORDS} measured records, or equal times.")
    if seen := len(tasks & trained):
        log.warning(
            f"The model was trained on {seen} of these {len(tasks)} tasks, so its figures are better than on new ones."
        )
    if networks:
        result["networks"] = {path: judge_network(path, own, data, scores) for path, own in networks.items()}
        for path, found in result["networks"].items():
            if missing := len(found["missing"]):
                total = missing + found["tasks"]
                log.warning(f"{path}: {missing} of its {total} tasks have no measured records here, and are left out.")
        every = [task for own in networks.values() for task in own]
        result["network"] = judge_network(", ".join(networks), every, data, scores)
    return result


def judge_network(path: str, tasks: list[Task], data: Dataset, scores: np.ndarray) -> dict[str, Any]:
    weights: dict[str, float] = {}
    for task in tasks:
        weights[canonical(task.key)] = weights.get(canonical(task.key), 0) + task.weight
    found = [(data.tasks[n], own, times) for n, own, times in metrics.timed_tasks(data, scores) if len(times)]
    found = [each for each in found if canonical(each[0].key) in weights]
    if not found:
        raise CostModelError(f"{path}: none of this network's tasks has measured records in these logs. Give its logs.")
    if len({task.machine for task, *_ in found}) > 1:
        raise CostModelError(
            f"{path}: this network's logs lie in several folders. Give one machine's, or --same-machine."
        )
    measured = {canonical(task.key) for task, *_ in found}
    missing = sorted({task.key for task in tasks if canonical(task.key) not in measured})
    parts = [(weights[canonical(task.key)], own, times) for task, own, times in found]
    return {f"top{k}": metrics.network_score(parts, k) for k in (1, 5)} | {"tasks": len(found), "missing": missing}
