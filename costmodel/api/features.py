"""`costmodel features`."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from costmodel import files
from costmodel.datasets.disk.npz import padded_rows, record_arrays, write_npz
from costmodel.datasets.logs.sources import Logs, Reading, Sources
from costmodel.files import PathLike

if TYPE_CHECKING:
    pass


def featurize(
    logs: Logs = None,
    *,
    output: PathLike | None = None,
    sets: str | Sequence[str] = "ansor",
    buffers: int = 5,
    cache_line: int | None = None,
    **reading: Unpack[Reading],
) -> dict[str, np.ndarray]:
    """Every record's features, in input order, as the arrays that `output` (an `.npz`) gets.

    `features` is `[record, store, column]` and `mask` `[record, store]`, all false for an invalid schedule. `names`
    names the columns. By record there are `file`, `line`, `task` (a number into `task_keys`) and `time` in seconds.
    `min_time` is each task's least time, and `normalized_throughput` that over the record's, or 0 if it has none.
    """
    if output is not None:
        files.check_output(output, "features")
    sources = Sources(logs, "analytic" in str(sets), **reading)
    from costmodel.features.extract import features_named

    data = sources.dataset(features_named(sets, buffers=buffers, cache_line=cache_line))
    features, _ = data.padded()
    arrays = record_arrays(data)
    if output is not None:
        write_npz(output, [features], arrays)
    return {"features": features} | arrays


def write_features(
    logs: Logs,
    output: PathLike,
    sets: str | Sequence[str],
    buffers: int,
    cache_line: int | None,
    **reading: Unpack[Reading],
) -> dict[str, np.ndarray]:
    """`featurize` in bounded memory: the rows wait in a temporary file. Returns every array but `features`."""
    files.check_output(output, "features")
    sources = Sources(logs, "analytic" in str(sets), **reading)
    from costmodel.datasets.dataset import Dataset
    from costmodel.features.extract import features_named

    folder = next(parent for parent in Path(output).absolute().parents if parent.is_dir())
    with files.resumable(output), tempfile.TemporaryFile(dir=folder) as spill:
        parts = []
        for data in sources.stream(features_named(sets, buffers=buffers, cache_line=cache_line)):
            start, stores = data.records["start"], data.records["stores"]
            spill.write(data.rows[np.repeat(start - np.cumsum(stores) + stores, stores) + np.arange(stores.sum())].data)
            parts.append(replace(data, rows=np.zeros((0, 0), np.float32)))
        arrays = record_arrays(Dataset.join(parts))
        spill.seek(0)
        write_npz(output, padded_rows(spill, arrays["mask"], len(arrays["names"])), arrays)
    return arrays
