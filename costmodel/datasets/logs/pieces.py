"""Cutting logs into pieces of bounded size, which worker processes lower while the main one compiles."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from costmodel.datasets.logs.lowering import LoweredPiece, Needs, Piece, lower_piece, runs_of
from costmodel.formats.catalog import Definitions
from costmodel.support.files import COMPRESSED_SUFFIXES
from costmodel.support.workers import Pending, in_order, may_start_processes, pool_of, start_early, usable_cores

_SMALL_BYTES = 1_500_000
"""Less text than this is lowered without workers, since starting them takes half a second."""
_READ_AHEAD_BYTES = 24 << 20
_LEAST_READ_AHEAD_SHARE = 1e-3
_COMPRESSION_RATIO = 30
_MAX_WORKERS = 16


class LoweredRun(NamedTuple):
    """A run of one log's lines, in the pieces that it was shared out in, and whether it is the log's `last`."""

    pieces: list[LoweredPiece]
    last: bool


def read_pieces(path: str, needs: Needs, after: int = 0) -> Iterator[Piece]:
    """A log's pieces after line number `after`, each of which carries its lines."""
    return (Piece(path, needs=needs, run=run) for run in runs_of(path, after))


def lower_logs(paths: Sequence[str], definitions: Definitions, needs: Needs) -> Iterator[LoweredRun]:
    """Lower these logs, in order. Workers start at once, and run a bounded way ahead of the caller.

    They read each log's first run themselves. The rest of a long log is read here, since a compressed file cannot be
    entered in the middle.
    """
    workers = _worker_count(paths)
    if workers and definitions.unsendable:
        workers = 0
    pool = pool_of(workers) if workers else None
    parts = max(workers // len(paths), 1)  # few, since each part of a log lowers most of its families again

    def start(piece: Piece) -> Pending[LoweredPiece]:
        if pool:
            return pool.start(lower_piece, piece, definitions)
        return partial(lower_piece, piece, definitions)

    first_pieces = (Piece(path, part, parts, needs) for path in paths for part in range(parts))
    first_lowered = in_order(start, first_pieces, 2 * workers + 1, _share_of_read_ahead)

    def runs_of_log(path: str) -> Iterator[LoweredRun]:
        first = [next(first_lowered) for _ in range(parts)]
        after = first[0].continues_after
        yield LoweredRun(first, last=not after)
        if after:
            for piece in in_order(start, read_pieces(path, needs, after), workers + 1):
                yield LoweredRun([piece], last=not piece.continues_after)

    def runs() -> Iterator[LoweredRun]:
        finished = False
        try:
            for path in paths:
                yield from runs_of_log(path)
            finished = True
        finally:
            if pool:
                pool.close(finished)

    return runs()


def start_workers_early(paths: Iterable[Path]) -> None:
    """Start the workers that these files and folders seem to need, so that they are ready once JAX is imported."""
    files = itertools.chain.from_iterable(path.rglob("*.json*") if path.is_dir() else [path] for path in paths)
    with suppress(OSError):  # a path that is amiss is reported when it is opened
        workers = _worker_count(str(file) for file in files if ".json" in file.suffixes)
        if workers:
            start_early(workers, lower_piece.__module__)


def _worker_count(paths: Iterable[str]) -> int:
    cores = usable_cores() if may_start_processes() else 1
    totals = itertools.accumulate(map(_text_bytes, paths))
    if cores < 2 or not any(total >= _SMALL_BYTES for total in totals):
        return 0
    return min(cores, _MAX_WORKERS)


def _share_of_read_ahead(piece: Piece) -> float:
    return max(_text_bytes(piece.path) / _READ_AHEAD_BYTES, _LEAST_READ_AHEAD_SHARE)


def _text_bytes(path: str) -> int:
    """About how much text a log holds."""
    size = os.path.getsize(path)
    return size * _COMPRESSION_RATIO if Path(path).suffix in COMPRESSED_SUFFIXES else size
