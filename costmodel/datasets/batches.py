"""Training batches: a few tasks, and a few records of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_LEAST_GAP = 0.08


class Batch(NamedTuple):
    """Arrays of one shape for every step. Only the records of one task compare."""

    rows: Any
    """`[task, record, store, column]`: the features, zero in padding."""
    mask: Any
    """`[task, record, store]`: which stores are real."""
    labels: Any
    """`[task, record]`: the task's least time over the record's, so higher is faster."""
    where: Any
    """`[task, record]`: false where a task has too few records to fill its row."""
    best: Any
    """`[task, 1]`: the task's least time, in seconds."""
    gap: Any
    """`[task, 1]`: the task's typical difference between two log times."""


class BatchSampler:
    """A batch depends only on the seed and the step, so a resumed or distributed run sees the same ones.

    `groups` holds each task's records, as numbers into `times`; `padded` gives their rows and mask.
    """

    def __init__(
        self,
        padded: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
        times: np.ndarray,
        groups: list[np.ndarray],
        shape: tuple[int, int],
        seed: tuple[int, ...],
        by_records: bool = False,
    ) -> None:
        self.padded, self.times, self.groups, self.shape, self.seed = padded, times, groups, shape, seed
        self.odds = np.array([len(own) for own in groups]) / sum(map(len, groups)) if by_records else None
        self.best = np.array([times[own].min() for own in groups])
        logs = (np.log(times[own[:: len(own) // 64 + 1]]) for own in groups)
        self.gaps = np.array([max(np.median(np.abs(each[:, None] - each)), _LEAST_GAP) for each in logs], np.float32)

    def batch(self, step: int, share: slice = slice(None)) -> Batch:
        """The batch of one step. `share` picks some of the step's tasks."""
        random, (tasks, records) = np.random.default_rng((*self.seed, step)), self.shape
        chosen = random.choice(len(self.groups), tasks, replace=len(self.groups) < tasks, p=self.odds)
        which, where = np.zeros(self.shape, int), np.zeros(self.shape, bool)
        for row, group in enumerate(chosen):
            some = random.choice(self.groups[group], min(records, len(self.groups[group])), replace=False)
            which[row], where[row, : len(some)] = np.resize(some, records), True
        best, gap = self.best[chosen[share], None], self.gaps[chosen[share], None]
        labels = np.maximum(best / self.times[which[share]], 1e-30).astype(np.float32)
        return Batch(*self.padded(which[share]), labels, where[share], best.astype(np.float32), gap)
