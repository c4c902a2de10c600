"""Running an array function on families of any structures and tasks, as one program for each bucket."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from costmodel.features.core.batching import streamed
from costmodel.lowering.tabulation.tables import Bucket, covering, layout_of
from costmodel.lowering.tabulation.tabulate import FamilyTables, Given, ScheduleTables, side_by_side

_STANDARD = (Bucket(24, 4, 4, 4, 1), Bucket(24, 8, 6, 6, 3))
"""Most schedules fit the first. Winograd's transforms, softmax and their like need the second."""

_ROOMY, _SNUG = Bucket(16, 4, 2, 2, 3), Bucket(4, 1, 1, 1, 1)
_MANY_STORES, _LONG = 32, Bucket(2, 16, 1, 1, 1)
_CACHED_CELLS, _MOST_CELLS = 1 << 19, 1 << 25

IN_MEMORY, FROM_LOGS, SEARCHING = 2e9, 4e8, 0
"""Kinds of patience. A compilation costs about as much as the first; a command keeps its programs for the next run."""


class Buckets:
    """Chooses the buckets for one function.

    It starts with roomy standard ones, so that other shapes and other logs find their program compiled. A snug bucket
    gets a program of its own once so many cells of padding, the `patience`, have been spent for the lack of it.
    """

    def __init__(self, patience: float) -> None:
        self._patience, self._compiled, self._wasted = patience, set[Bucket](), Counter[Bucket]()

    def holding(self, parts: Sequence[FamilyTables]) -> Bucket:
        needed = covering(part.bucket for part in parts)
        if needed.stores > _MANY_STORES:  # some tables grow with their square, so padding would cost too much memory
            return needed.multiples(_LONG)
        standard = next((each for each in _STANDARD if each.holds(needed)), None) or needed.multiples(_ROOMY)
        best = min([standard, *sorted(each for each in self._compiled if each.holds(needed))], key=_cells)
        snug = needed.multiples(_SNUG)
        if best not in self._compiled or _cells(best) > 1.25 * _cells(snug):
            self._wasted[snug] += (_cells(best) - _cells(snug)) * sum(part.size for part in parts)
            best = snug if self._wasted[snug] > self._patience else best
        self._compiled.add(best)
        return best


def _cells(bucket: Bucket) -> int:
    return layout_of(bucket).size


def over_families(
    kernel: Callable[[ScheduleTables], Any], parts: Sequence[FamilyTables], bucket: Bucket, given: Given
) -> Any:
    """The kernel's results for all the parts' schedules in order, as NumPy arrays whose first axis runs over them."""
    size = _chunk_size(bucket)
    chunks = list(_chunks((part.padded(bucket) for part in parts), size))

    def run(start: int) -> Any:
        own = {name: rows[start : start + size] for name, rows in given.items()}
        return kernel(side_by_side(chunks[start // size], size, own))

    return streamed(run, sum(part.size for part in parts), size)


def _chunk_size(bucket: Bucket) -> int:
    """Schedules in one call: few in a standard bucket, for short logs; else as many as stay in the cache."""
    if bucket.stores > _MANY_STORES:
        most = max(4 * _CACHED_CELLS // _cells(bucket), 1)
    elif jax.default_backend() != "cpu":
        most = 4096
    else:
        most = 64 if bucket in _STANDARD else min(max(_CACHED_CELLS // _cells(bucket), 64), 512)
    return 1 << max(min(most, _MOST_CELLS // _cells(bucket)).bit_length() - 1, 0)


def _chunks(parts: Iterable[FamilyTables], size: int) -> Iterator[list[FamilyTables]]:
    chunk, room = [], size
    for part in parts:
        start = 0
        while start < part.size:
            chunk.append(part._replace(values=part.values[:, start : start + room]))
            start, room = start + room, room - chunk[-1].size
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


def store_order(parts: Sequence[FamilyTables], stores: int) -> np.ndarray:
    """The row that holds each schedule's first store, its second and so on, and then the padding, as `[schedule,
    stores]`.
    """
    order, stop = np.tile(np.arange(stores), (sum(part.size for part in parts), 1)), 0
    for part in parts:
        order[stop : (stop := stop + part.size), : part.bucket.stores] = part.field("place").argsort(0).T
    return order
