"""Judging scores against measured times."""

from typing import Any

import numpy as np

from costmodel.datasets.dataset import Dataset
from costmodel.errors import CostModelError
from costmodel.formats.tasks import Task
from costmodel.graph.workloads.keys import canonical
from costmodel.training import metrics


def judge_network(path: str, tasks: list[Task], data: "Dataset", scores: np.ndarray) -> dict[str, Any]:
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
