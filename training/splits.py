"""Which records are held out for validation."""

import numpy as np

from costmodel.training.dataset import Dataset
from costmodel.training.recipe import Split


def held_out(data: Dataset, split: Split, share: float, seed: int, fold: int = 0) -> np.ndarray:
    """A mask of about `share` of the workloads, of the machines, or of each task's records. Folds do not overlap
    until they have gone round. A workload is held out on all its machines at once. Some records are always left."""
    random = np.random.default_rng(seed)
    if split == "within-task":
        mask = np.zeros(len(data), bool)
        for _, own in data.by_task():
            mask[_fold(random.permutation(own), int(share * len(own)), fold)] = True
        return mask
    names = np.array([task.key if split == "task" else task.machine for task in data.tasks])
    group = np.unique(names, return_inverse=True)[1][data.records["task"]]
    groups = random.permutation(np.unique(group))
    count = max(round(share * len(groups)), split == "machine" and share > 0)
    return np.isin(group, _fold(groups, min(count, len(groups) - 1), fold))


def _fold(items: np.ndarray, count: int, fold: int) -> np.ndarray:
    return np.roll(items, -count * fold)[:count]
