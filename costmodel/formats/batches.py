"""Logs to tables: records are grouped by sketch, and each sketch is lowered once. Nothing here imports JAX,
so it runs in light worker processes while the main one compiles."""

import gc
import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from costmodel.errors import CostModelError
from costmodel.formats.catalog import Catalog, Definitions, UnknownWorkloadError, check_notes
from costmodel.formats.log import DamagedArchiveError, Record, lines_of, parse_record
from costmodel.graph.graph import Graph
from costmodel.hardware import Target
from costmodel.schedule.state import State
from costmodel.schedule.steps import Step, open_knobs
from costmodel.schedule.tables import Tables, bucket_of, covering, stack
from costmodel.schedule.tabulate import tabulate

SHARED = 32
"""Records that must share a sketch for symbolic lowering to pay. Below that, each one's knobs are folded in."""

_BLOCK = 128
_SMALL_BYTES = 150_000


class Piece(NamedTuple):
    """Every `parts`-th block of a log's lines, from block number `part`."""

    path: str
    part: int = 0
    parts: int = 1


class Problem(NamedTuple):
    """What is wrong with `count` records, of which `line` is the first."""

    line: int
    text: str
    count: int = 1


@dataclass
class Lowered:
    """A piece's records, by position. Those in neither `shared` nor `folded` have a problem."""

    piece: Piece
    line: list[int] = field(default_factory=list)
    time: list[float] = field(default_factory=list)
    error: list[int] = field(default_factory=list)
    task: list[int] = field(default_factory=list)
    tasks: dict[tuple[str, Target], int] = field(default_factory=dict)
    shared: list[tuple[list[int], Tables, np.ndarray]] = field(default_factory=list)  # positions, tables, knobs
    folded: list[tuple[list[int], Tables]] = field(default_factory=list)  # positions of one target, stacked tables
    problems: list[Problem] = field(default_factory=list)


def lower_piece(piece: Piece, definitions: Definitions) -> Lowered:
    """Read and lower. A fault in the log becomes a `Problem`; only an unreadable file raises."""
    result, collecting = Lowered(piece), gc.isenabled()
    gc.disable()  # lowering makes many small objects that live until it ends, and tracing them would double its time
    try:
        _lower(result, _grouped(result), definitions.catalog())
    finally:
        if collecting:
            gc.enable()
    result.problems.sort()
    return result


Groups = dict[tuple[int, tuple[Step, ...]], list[tuple[int, Record, list[int]]]]


def _grouped(result: Lowered) -> Groups:
    path, part, parts = result.piece
    groups: Groups = {}
    try:
        for number, text in lines_of(path):
            if number // _BLOCK % parts != part:
                continue
            try:
                record = parse_record(text, number)
            except CostModelError as error:
                result.problems.append(Problem(number, f"{path}:{number}: {error}."))
                continue
            task = result.tasks.setdefault((record.key, record.target), len(result.tasks))
            steps, knobs = open_knobs(record.steps)
            groups.setdefault((task, steps), []).append((len(result.line), record, knobs))
            result.line.append(number)
            result.time.append(record.time)
            result.error.append(record.error)
            result.task.append(task)
    except DamagedArchiveError as error:
        result.problems += [Problem(2**62, str(error))] if part == 0 else []
    return groups


def _lower(result: Lowered, groups: Groups, catalog: Catalog) -> None:
    folded: dict[Target, list[tuple[int, Tables]]] = {}
    faults: dict[tuple[int, Any], Problem] = {}

    def fault(task: int, record: Record, error: CostModelError, count: int = 1) -> None:
        """One message for all of a task's records that fail in one way."""
        kind = type(error), "" if isinstance(error, UnknownWorkloadError) else str(error)[-40:]
        first = faults.get((task, kind), Problem(record.line, f"{result.piece.path}:{record.line}: {error}", 0))
        faults[task, kind] = first._replace(count=first.count + count)

    for (task, steps), members in groups.items():
        first = members[0][1]
        try:
            graph = catalog.graph(first.key)
            tables, notes = _sketch_tables(graph, first.target, steps) if len(members) >= SHARED else (None, {})
        except CostModelError as error:
            fault(task, first, error, len(members))
            continue
        sound = []
        for position, record, knobs in members:
            try:
                if tables is None:
                    state = State(graph, record.steps)
                    check_notes(record, state.notes)
                    folded.setdefault(record.target, []).append((position, tabulate(state, record.target)))
                else:
                    check_notes(record, notes)
                    sound.append((position, knobs))
            except CostModelError as error:
                fault(task, record, error)
        if tables is not None and sound:
            result.shared.append(
                ([position for position, _ in sound], tables, np.array([k for _, k in sound], np.float32))
            )
    for each in folded.values():
        for start in range(0, len(each), 1024):
            positions, many = zip(*each[start : start + 1024])
            result.folded.append((list(positions), stack(many, covering(map(bucket_of, many)))))
    result.problems += faults.values()


@lru_cache(maxsize=256)
def _sketch_tables(graph: Graph, target: Target, steps: tuple[Step, ...]) -> tuple[Tables, dict[int, int]]:
    state = State(graph, steps)
    return tabulate(state, target), state.notes


def pieces_of(paths: Sequence[str], workers: int) -> list[Piece]:
    """A piece a file, or several when there are too few files to keep the workers busy."""
    parts = -(-workers // len(paths)) if paths and workers else 1
    return [Piece(path, part, parts) for path in paths for part in range(parts)]


def default_workers(paths: Sequence[str]) -> int:
    """None for a little data, since a worker takes a third of a second to start."""
    size = sum(os.path.getsize(path) * (30 if Path(path).suffix in (".gz", ".xz") else 1) for path in paths)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 0 if size < _SMALL_BYTES or cores < 2 else min(cores, 16)


def lower_logs(paths: Sequence[str], definitions: Definitions, workers: int | None = None) -> Iterator[Lowered]:
    """The pieces of these logs, in order. Workers start at once and run a bounded way ahead of the caller."""
    workers = default_workers(paths) if workers is None else workers
    pieces = iter(pieces_of(paths, workers))
    if not workers:
        return (lower_piece(piece, definitions) for piece in pieces)
    import loky

    pool = loky.get_reusable_executor(workers, timeout=5, env={"OPENBLAS_NUM_THREADS": "1"})
    pending = deque(pool.submit(lower_piece, piece, definitions) for piece in itertools.islice(pieces, 64 * workers))

    def results() -> Iterator[Lowered]:
        try:
            while pending:
                pending.extend(pool.submit(lower_piece, piece, definitions) for piece in itertools.islice(pieces, 1))
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    return results()
