"""Keeping a batch varied. Left alone, an evolutionary search fills it with near copies of the model's favourite."""

from collections.abc import Sequence

import numpy as np

_REACH = 0.15
"""Two candidates are alike within this share of the typical squared distance between two random ones."""
_OPERATIONS = slice(0, 7)
"""The columns that count a store's floating-point operations."""


class Variety:
    """How crowded each candidate of a task is: by those measured, and by better ones met since the last batch."""

    def __init__(self, sample: Sequence[np.ndarray]) -> None:
        """`sample` holds the stores' rows of some typical candidates, which set the scale of distances."""
        points = _points(sample)
        self._scale = 1 / np.maximum(points.std(0), 0.5)
        self._reach = _REACH * max(float(np.median(_distances(points * self._scale, points * self._scale))), 1.0)
        self.restart([])

    def restart(self, measured: Sequence[np.ndarray]) -> None:
        """Begin a batch."""
        self._measured = self._placed(measured)
        self._rivals, self._scores = self._measured[:0], np.zeros(0)

    def crowding(self, matrices: Sequence[np.ndarray], scores: np.ndarray) -> np.ndarray:
        """How closely each candidate resembles a better one: from 0, unlike any, to 1, a copy.

        Each must have stores.
        """
        points = self._placed(matrices)
        rivals, theirs = np.concatenate([self._rivals, points]), np.concatenate([self._scores, scores])
        ahead = (theirs > scores[:, None]) | (
            (theirs == scores[:, None]) & (np.arange(len(theirs)) < np.arange(len(self._scores), len(theirs))[:, None])
        )
        nearest = np.where(ahead, _distances(points, rivals), np.inf).min(1)
        copied = _distances(points, self._measured).min(1, initial=np.inf) < 1e-6  # neighbours of these are welcome
        best = np.argsort(-theirs, kind="stable")[:1024]
        self._rivals, self._scores = rivals[best], theirs[best]
        return np.where(copied, 1.0, np.exp(-nearest / self._reach))

    def _placed(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        stored = [rows for rows in matrices if len(rows)]
        return _points(stored) * self._scale if stored else np.zeros((0, len(self._scale)))


def _points(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Each candidate's busiest store, which decides its speed, and faintly the others."""
    return np.array(
        [np.concatenate([rows[rows[:, _OPERATIONS].sum(1).argmax()], 0.3 * rows.mean(0)]) for rows in matrices], float
    )


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0)
