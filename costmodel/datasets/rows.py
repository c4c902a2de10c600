"""Views of a data set's rows, which copy nothing until some rows are asked for."""

from typing import Any

import numpy as np


class Chained:
    """Several arrays of rows as one, without a copy: they may be mapped from disk."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts: list[Any] = [
            each for part in parts for each in (part.parts if isinstance(part, Chained) else [part])
        ]
        self.starts = np.cumsum([0, *map(len, self.parts)])
        self.shape = (int(self.starts[-1]), self.parts[0].shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        owner = np.searchsorted(self.starts, rows, "right") - 1
        if len(rows) and owner.min() == owner.max():
            return self.parts[owner[0]][rows - self.starts[owner[0]]]
        found = np.empty((len(rows), self.shape[1]), np.float32)
        for part in np.unique(owner):
            found[owner == part] = self.parts[part][rows[owner == part] - self.starts[part]]
        return found


class Columns:
    """Some columns of an array of rows."""

    def __init__(self, rows: Any, columns: list[int]) -> None:
        self.rows, self.columns, self.shape = rows, np.array(columns), (len(rows), len(columns))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.rows[rows].take(self.columns, axis=1)
