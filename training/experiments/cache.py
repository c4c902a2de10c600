"""An experiment's finished pieces. Each file is named by a digest of all that went into it, and written whole."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from costmodel import __version__, files
from costmodel.features.sets import Features
from costmodel.hardware import Hardware
from costmodel.training.dataset import RECORD, Dataset, TaskId

VERSION = 1
"""Part of every digest, so files of another format are never opened."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(msgspec.json.encode([VERSION, __version__, *parts], order="sorted")).hexdigest()[:32]


def meaning(features: Features) -> Any:
    """What a digest must cover for these columns to mean the same."""
    return [features, features.versions, features.names]


class _Index(msgspec.Struct):
    features: Features
    rows: int
    records: bytes
    files: list[str]
    tasks: list[TaskId]
    hardware: Hardware | None


def save_data(parts: Iterable[Dataset], path: Path) -> None:
    """Rows go to `path` as float32, a log at a time. The index beside it comes last, and marks them complete."""
    kept = []
    with files.atomic(path) as file:
        for part in parts:
            file.write(np.asarray(part.rows[np.arange(len(part.rows))], "<f4").tobytes())
            kept.append(replace(part, rows=np.zeros((len(part.rows), 0))))
    data = Dataset.join(kept)
    index = _Index(
        data.features, len(data.rows), data.records.tobytes(), list(data.files), list(data.tasks), data.hardware
    )
    files.write(path.with_suffix(".json"), msgspec.json.encode(index))


def load_data(path: Path, features: Features | None = None) -> Dataset | None:
    """The stored data set, with the columns of `features` only; None if it is missing or damaged."""
    try:
        index = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=_Index)
        shape, records = (index.rows, len(index.features.names)), np.frombuffer(index.records, RECORD)
        rows: Any = np.asarray(np.memmap(path, "<f4", "r", shape=shape)) if index.rows else np.zeros(shape, "<f4")
    except (OSError, ValueError):
        return None
    if features and features != index.features:
        place = {name: n for n, name in enumerate(index.features.names)}
        rows = _Columns(rows, np.array([place[name] for name in features.names]))
    return Dataset(features or index.features, rows, records, index.files, index.tasks, index.hardware)


class _Columns:
    """Some columns of an array of rows, without a copy."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray) -> None:
        self.rows, self.columns, self.shape = rows, columns, (len(rows), len(columns))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.rows[rows].take(self.columns, axis=1)
