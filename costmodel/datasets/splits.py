"""Which records are held out for validation."""

from typing import Literal

import numpy as np

from costmodel.datasets.dataset import Dataset

Split = Literal["task", "within-task", "machine"]


def held_out(
    data: Dataset, split: Split, share: float, seed: int, fold: int = 0, tasks: list[np.ndarray] | None = None
) -> np.ndarray:
    """A mask of about `share` of the workloads, of the machines, or of each task's records. Folds do not overlap
    until they have gone round. A workload is held out on all its machines at once. Some records are always left.

    `tasks` holds the records of each task that take part; by default, all do.
    """
    random, mask = np.random.default_rng(seed), np.zeros(len(data), bool)
    tasks = [own for _, own in data.by_task()] if tasks is None else tasks
    if split == "within-task":
        for own in tasks:
            mask[_fold(random.permutation(own), int(share * len(own)), fold)] = True
        return mask
    ids = [data.tasks[data.records["task"][own[0]]] for own in tasks]
    names = [task.key if split == "task" else task.machine for task in ids]
    groups = random.permutation(np.array(sorted(set(names)), object))
    count = max(round(share * len(groups)), split == "machine" and share > 0)
    chosen = set(_fold(groups, min(count, len(groups) - 1), fold))
    for own, name in zip(tasks, names):
        mask[own] = name in chosen
    return mask


def _fold(items: np.ndarray, count: int, fold: int) -> np.ndarray:
    return np.roll(items, -count * fold)[:count]
