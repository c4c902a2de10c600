"""Training batches: a few tasks, and a few records of each."""

from typing import Any, NamedTuple

import numpy as np

from costmodel.datasets.dataset import Dataset

_LEAST_GAP = 0.08


class Batch(NamedTuple):
    """`[task, record, ...]`. Log times are relative to the task's best, which `log_best` gives in seconds.

    `gap` is the task's typical difference between two log times.
    """

    rows: Any
    stores: Any
    log_times: Any
    present: Any
    log_best: Any
    gap: Any


def comparable(data: Dataset, groups: list[np.ndarray] | None = None) -> list[np.ndarray]:
    """Those `groups` of records that have at least one pair to learn from; by default, each task's usable records."""
    times = data.records["time"]
    if groups is None:
        usable = data.usable
        groups = [own[usable[own]] for _, own in data.by_task()]
    return [own for own in groups if len(own) > 1 and times[own].min() < times[own].max()]


class BatchSampler:
    """A batch depends only on the seed and the step, so a resumed or distributed run sees the same ones."""

    def __init__(
        self, data: Dataset, groups: list[np.ndarray], stores: int, tasks: int, records: int, seed: tuple[int, ...]
    ) -> None:
        self.data, self.stores, self.tasks, self.records, self.seed = data, stores, tasks, records, seed
        self.groups = groups
        self.best = [data.records["time"][own].min() for own in self.groups]
        logs = (np.log(data.records["time"][own[:: len(own) // 64 + 1]]) for own in self.groups)
        self.gaps = np.array([max(np.median(np.abs(each[:, None] - each)), _LEAST_GAP) for each in logs], np.float32)

    def batch(self, step: int, share: slice = slice(None)) -> Batch:
        """`share` picks some of the step's tasks."""
        random = np.random.default_rng((*self.seed, step))
        chosen = random.choice(len(self.groups), self.tasks, replace=len(self.groups) < self.tasks)
        which, present = np.zeros((self.tasks, self.records), int), np.zeros((self.tasks, self.records), bool)
        for row, group in enumerate(chosen):
            some = random.choice(self.groups[group], min(self.records, len(self.groups[group])), replace=False)
            which[row], present[row, : len(some)] = np.resize(some, self.records), True
        best = np.log([self.best[group] for group in chosen])[share, None].astype(np.float32)
        relative = np.log(self.data.records["time"][which[share]]).astype(np.float32) - best
        return Batch(
            *self.data.padded(which[share], self.stores), relative, present[share], best, self.gaps[chosen[share], None]
        )
