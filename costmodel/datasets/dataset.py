"""Featurised records, with their stores' rows packed end to end."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from costmodel.errors import CostModelError
from costmodel.features.sets import Features
from costmodel.graph.workloads.keys import canonical
from costmodel.hardware.description import Hardware

RECORD = np.dtype(
    [("start", "i8"), ("stores", "i4"), ("file", "i4"), ("line", "i8"), ("task", "i4"), ("error", "i4"), ("time", "f8")]
)
"""`start` and `stores` locate a record's rows; an invalid one has none. `time` is in seconds, and NaN if unusable."""


class TaskId(msgspec.Struct, frozen=True):
    """Records whose times may be compared. `machine` is the log's folder, or empty if folders were pooled."""

    key: str
    target: str
    machine: str

    @property
    def identity(self) -> tuple[str, str, str]:
        """Equal for two spellings of one workload key."""
        return canonical(self.key), self.target, self.machine


def merged(tasks: Iterable[TaskId], known: dict[tuple[str, str, str], tuple[int, TaskId]]) -> np.ndarray:
    """Each task's number among the `known` ones, which gain those that are new."""
    return np.array([known.setdefault(task.identity, (len(known), task))[0] for task in tasks], int)


@dataclass(frozen=True)
class Dataset:
    """`records` is an array of `RECORD`, whose `file` and `task` index `files` and `tasks`.

    `rows` is `[row, column]`: an array, or anything that an array of row numbers can index.
    `hardware` is the machine that the features describe, if they describe one and only one.
    """

    features: Features
    rows: Any
    records: np.ndarray
    files: Sequence[str]
    tasks: Sequence[TaskId]
    hardware: Hardware | None = None

    @classmethod
    def of(
        cls,
        features: Features,
        matrices: Sequence[np.ndarray],
        times: Sequence[float],
        tasks: Sequence[TaskId],
        file: str = "",
        lines: Sequence[int] | None = None,
        hardware: Hardware | None = None,
    ) -> "Dataset":
        """From each record's `[store, column]` matrix, time and task. A time that is not positive counts as none."""
        ids = {task: n for n, task in enumerate(dict.fromkeys(tasks))}
        records, seconds = np.zeros(len(matrices), RECORD), np.asarray(times, float)
        records["stores"] = [len(matrix) for matrix in matrices]
        records["start"] = np.cumsum(records["stores"]) - records["stores"]
        records["line"] = np.arange(1, len(matrices) + 1) if lines is None else lines
        records["task"] = [ids[task] for task in tasks]
        records["time"] = np.where((seconds > 0) & np.isfinite(seconds), seconds, np.nan)
        width = len(features.names)
        rows = np.concatenate([np.zeros((0, width), np.float32), *(m for m in matrices if len(m))], dtype=np.float32)
        return cls(features, rows, records, [file], list(ids), hardware)

    @classmethod
    def join(cls, parts: Sequence["Dataset"]) -> "Dataset":
        """One after another. Equal tasks and files merge."""
        if len({part.features for part in parts}) != 1:
            raise CostModelError(
                "These sources have different feature sets, so they cannot be used together. Give one kind."
            )
        if len(parts) == 1:
            return parts[0]
        files: dict[str, int] = {}
        tasks: dict[Any, tuple[int, TaskId]] = {}
        records, start, at = np.empty(sum(map(len, parts)), RECORD), 0, 0
        for part in parts:
            moved = records[at : at + len(part)]
            moved[:] = part.records
            moved["start"] += start
            moved["file"] = np.array([files.setdefault(name, len(files)) for name in part.files], int)[moved["file"]]
            moved["task"] = merged(part.tasks, tasks)[moved["task"]]
            start, at = start + len(part.rows), at + len(part)
        machines = [part.hardware for part in parts if len(part)]
        hardware = machines[0] if machines and all(each == machines[0] for each in machines) else None
        rows = _Chained([part.rows for part in parts])
        return cls(parts[0].features, rows, records, list(files), [task for _, task in tasks.values()], hardware)

    def __len__(self) -> int:
        return len(self.records)

    @property
    def resident_bytes(self) -> int:
        """Of the rows that are in memory."""
        parts = self.rows.parts if isinstance(self.rows, _Chained) else [self.rows]
        return sum(part.nbytes for part in parts if isinstance(part, np.ndarray))

    def select(self, which: np.ndarray) -> "Dataset":
        """Some of the records, by mask or by number. The rows are shared."""
        return replace(self, records=self.records[which])

    def on(self, machine: str) -> "Dataset":
        """With every task on this machine."""
        return replace(self, tasks=[TaskId(task.key, task.target, machine) for task in self.tasks])

    @property
    def usable(self) -> np.ndarray:
        """Which records have both features and a time."""
        return (self.records["stores"] > 0) & np.isfinite(self.records["time"])

    def by_task(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each task's number, with the numbers of its records."""
        order = np.argsort(self.records["task"], kind="stable")
        counts = np.bincount(self.records["task"])
        return zip(np.flatnonzero(counts).tolist(), np.split(order, np.cumsum(counts[counts > 0])[:-1]))

    def padded(
        self, which: np.ndarray | slice = slice(None), stores: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Features `[..., store, column]`, zero in padding, and the mask `[..., store]`, of some records."""
        records = self.records[which]
        slot = np.arange(stores or max(int(records["stores"].max(initial=0)), 1))
        mask = slot < records["stores"][..., None]
        features = np.zeros((*mask.shape, self.rows.shape[1]), np.float32)
        numbers, flat = (records["start"][..., None] + slot)[mask], features.reshape(-1, features.shape[-1])
        places = np.flatnonzero(mask)
        for start in range(0, len(places), 2048):  # a little at a time, so that the copies stay in the cache
            flat[places[start : start + 2048]] = self.rows[numbers[start : start + 2048]]
        return features, mask


class _Chained:
    """Several arrays of rows as one, without a copy: they may be mapped from disk."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts: list[Any] = [
            each for part in parts for each in (part.parts if isinstance(part, _Chained) else [part])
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
