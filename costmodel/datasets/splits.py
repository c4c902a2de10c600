"""Which records are held out."""

from typing import Literal

import numpy as np

Split = Literal["task", "within-task", "machine"]


def held_out(
    size: int, tasks: list[np.ndarray], names: list[str] | None, share: float, seed: int, fold: int, least: int
) -> np.ndarray:
    """A mask of `size` records. `tasks` holds each task's records, and tasks with equal `names` go together.

    It holds about `share` of the names and at least `least`, but never all; without names, that share of each task.
    Folds do not overlap until they have gone round.
    """
    random, mask = np.random.default_rng(seed), np.zeros(size, bool)
    if names is None:
        for own in tasks:
            mask[_fold(random.permutation(own), int(share * len(own)), fold)] = True
        return mask
    groups = random.permutation(np.array(sorted(set(names)), object))
    chosen = set(_fold(groups, min(max(round(share * len(groups)), least), len(groups) - 1), fold))
    for own, name in zip(tasks, names):
        mask[own] = name in chosen
    return mask


def _fold(items: np.ndarray, count: int, fold: int) -> np.ndarray:
    return np.roll(items, -count * fold)[:count]
