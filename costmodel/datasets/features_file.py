"""The features file: every record's rows, padded, in one `.npz`."""

import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from costmodel.datasets.dataset import Dataset
from costmodel.support import files
from costmodel.support.files import PathLike
from costmodel.support.outputs import resumable

VERSION = 1
_RECORDS_PER_WRITE = 256
_FLOAT = np.dtype("<f4")


def record_arrays(data: Dataset) -> dict[str, np.ndarray]:
    """Every array of a features file but `features` itself."""
    task = data.records["task"]
    time = data.records["time"]
    stores = data.records["stores"]
    min_time = np.full(len(data.tasks), np.nan)
    np.fmin.at(min_time, task, time)
    return {
        "mask": np.arange(max(int(stores.max(initial=0)), 1)) < stores[:, None],
        "names": np.array(data.features.names),
        "file": np.array(data.files)[data.records["file"]],
        "line": data.records["line"].copy(),
        "task": task.copy(),
        "time": time.copy(),
        "task_keys": np.array([task.key for task in data.tasks]),
        "min_time": min_time,
        "normalized_throughput": np.nan_to_num(min_time[task] / time),
        "version": np.array(VERSION),
    }


def write_features_file(chunks: Iterable[Dataset], output: PathLike) -> dict[str, np.ndarray]:
    """Write a features file in bounded memory, and return its `record_arrays`.

    The rows wait in a temporary file, since the padding is not known until the last chunk.
    """
    folder = next(parent for parent in Path(output).absolute().parents if parent.is_dir())
    with resumable(output), tempfile.TemporaryFile(dir=folder) as packed:
        parts = []
        for data in chunks:
            packed.write(_packed_rows(data).data)
            parts.append(data.without_rows())
        arrays = record_arrays(Dataset.join(parts))
        packed.seek(0)
        with files.atomic(output) as file, zipfile.ZipFile(file, "w") as archive:
            with archive.open("features.npy", "w", force_zip64=True) as member:
                _write_padded(packed, arrays["mask"], len(arrays["names"]), member)
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    return arrays


def _packed_rows(data: Dataset) -> np.ndarray:
    """The records' rows, in the records' order and with no gaps."""
    stores = data.records["stores"]
    packed_start = np.cumsum(stores) - stores
    shifts = np.repeat(data.records["start"] - packed_start, stores)
    return data.rows[np.arange(stores.sum()) + shifts]


def _write_padded(packed: IO[bytes], mask: np.ndarray, columns: int, file: IO[bytes]) -> None:
    """Write packed rows as a padded `.npy` array, a few records at a time, which `np.save` cannot do."""
    header = {"descr": _FLOAT.str, "fortran_order": False, "shape": (*mask.shape, columns)}
    np.lib.format.write_array_header_1_0(file, header)
    for start in range(0, len(mask), _RECORDS_PER_WRITE):
        real = mask[start : start + _RECORDS_PER_WRITE]
        rows = np.frombuffer(packed.read(int(real.sum()) * columns * _FLOAT.itemsize), np.float32)
        padded = np.zeros((*real.shape, columns), _FLOAT)
        padded[real] = rows.reshape(-1, columns)
        file.write(padded.data)
