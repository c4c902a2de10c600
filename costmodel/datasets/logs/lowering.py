"""Lowering a log's records to tables. They are grouped into families, and each family is lowered once.

Nothing here imports JAX, so it runs in light worker processes while the main one compiles.
"""

import gc
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from costmodel.datasets.chunks import RECORDS_PER_CHUNK, Problem
from costmodel.datasets.logs import grouping
from costmodel.datasets.logs.grouping import CutLine, SketchLines
from costmodel.formats.catalog import Catalog, Definitions, check_notes
from costmodel.formats.log import CutShortError, LoggedOutcome, Record, lines_of, parse_outcome, parse_record
from costmodel.hardware.target import Target
from costmodel.lowering.tabulation.tables import OptionalFields
from costmodel.lowering.tabulation.tabulate import FamilyTables, lowered
from costmodel.schedule.family import IndexedFamily, merged, separated
from costmodel.schedule.sketch import Structure
from costmodel.schedule.state import State
from costmodel.schedule.steps import Step, open_knobs
from costmodel.support.errors import CostModelError
from costmodel.support.garbage import garbage_collection_paused

_RUN_LINES = RECORDS_PER_CHUNK
_RUN_CHARACTERS = 32 << 20
_STRIPE_LINES = 128
"""Workers that share a run take turns at stripes of so many lines."""
_RECORDS_WORTH_COLLECTING = 1500
_AFTER_EVERY_LINE = 2**62
_MESSAGE_TAIL = 40
"""Two errors whose messages end in the same so many characters count as one."""


class Run(NamedTuple):
    """Consecutive lines of a log, with their numbers."""

    lines: list[tuple[int, str]]
    more: bool = False
    """Whether further lines follow."""
    fault: str = ""
    """What ended the reading early, if anything did."""


def runs_of(path: str, after: int = 0) -> Iterator[Run]:
    """A log's lines after line number `after`, in runs of bounded size. There is always a last one."""
    lines: list[tuple[int, str]] = []
    characters = 0
    try:
        for number, text in lines_of(path):
            if len(lines) == _RUN_LINES or characters > _RUN_CHARACTERS:
                yield Run(lines, more=True)
                lines = []
                characters = 0
            if number > after:
                lines.append((number, text))
                characters += len(text)
    except CutShortError as error:
        yield Run(lines, fault=str(error))
    else:
        yield Run(lines)


class Needs(NamedTuple):
    """What the features read: which optional fields of the tables, and whether each record's sketch."""

    fields: OptionalFields = OptionalFields.ALL
    sketches: bool = False


class Piece(NamedTuple):
    """One worker's share of a `run`, by default the log's first: every `parts`-th stripe, from number `part`."""

    path: str
    part: int = 0
    parts: int = 1
    needs: Needs = Needs()
    run: Run | None = None


class LoweredFamily(NamedTuple):
    """The tables of one family, and the positions of its records in their piece."""

    positions: np.ndarray
    tables: FamilyTables


class SketchRecords(NamedTuple):
    """The positions of one sketch's records in their piece, the sketch's steps, and the records' knobs."""

    positions: list[int]
    steps: tuple[Step, ...]
    knobs: np.ndarray


@dataclass
class LoweredPiece:
    """A piece's records, by position. Those in none of the `families` have a problem."""

    path: str
    continues_after: int = 0
    """The number of the run's last line, if the log goes on."""
    line: list[int] = field(default_factory=list)
    time: list[float] = field(default_factory=list)
    error: list[int] = field(default_factory=list)
    task: list[int] = field(default_factory=list)
    tasks: dict[tuple[str, Target], int] = field(default_factory=dict)
    """Each task's number, by its workload key and its target."""
    families: list[LoweredFamily] = field(default_factory=list)
    sketches: list[SketchRecords] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def lower_piece(piece: Piece, definitions: Definitions) -> LoweredPiece:
    """Read and lower a piece. A fault in the log becomes a `Problem`; only an unreadable file raises."""
    with garbage_collection_paused():
        result = _PieceLowerer(piece, definitions.catalog()).run()
        if len(result.line) > _RECORDS_WORTH_COLLECTING:
            gc.collect(0)  # the nests are cycles that hold long vectors, in too few objects to start a collection
    return result


class _PieceLowerer:
    """The state of `lower_piece`."""

    def __init__(self, piece: Piece, catalog: Catalog) -> None:
        self.piece = piece
        self.catalog = catalog
        self.result = LoweredPiece(piece.path)
        self.families: list[IndexedFamily] = []
        self.faults: dict[tuple[int, str], Problem] = {}

    def run(self) -> LoweredPiece:
        by_form: dict[Hashable, list[SketchLines]] = {}
        for lines in self._lines_by_sketch():
            sketch = self._sketch_of(lines)
            if sketch is not None:
                by_form.setdefault(sketch.form, []).append(sketch)
        for alike in by_form.values():
            self._add_alike(alike)
        for family in merged(self.families):
            for positions, tables in lowered(family, self.piece.needs.fields):
                if isinstance(tables, CostModelError):
                    self._add_fault(positions[0], tables)
                else:
                    self.result.families.append(LoweredFamily(positions, tables))
        self.result.problems = sorted([*self.result.problems, *self.faults.values()])
        return self.result

    def _lines_by_sketch(self) -> Iterable[list[CutLine]]:
        path, part, parts, _, run = self.piece
        run = run or next(runs_of(path))
        groups: dict[Hashable, list[CutLine]] = {}
        for number, text in run.lines:
            if number // _STRIPE_LINES % parts == part:
                skeleton, line = grouping.cut(number, text)
                groups.setdefault(skeleton, []).append(line)
        if run.more:
            self.result.continues_after, _ = run.lines[-1]
        if run.fault and part == 0:
            self.result.problems.append(Problem(_AFTER_EVERY_LINE, run.fault, records=0))
        return groups.values()

    def _sketch_of(self, lines: list[CutLine]) -> SketchLines | None:
        """Parse the first of a sketch's lines. Those that are unusual are added one by one, and left out."""
        plain = []
        outcomes = []
        for line in lines:
            outcome = parse_outcome(line.result)
            if outcome is None:
                self._add_line(line)
            else:
                plain.append(line)
                outcomes.append(outcome)
        if not plain:
            return None
        try:
            first = parse_record(plain[0].text)
            steps, knobs = open_knobs(first.steps)
            sketch = separated(Structure(self.catalog.graph(first.key), first.target, steps))
        except CostModelError:
            for line in plain:
                self._add_line(line)
            return None
        return SketchLines(self._task_number(first), plain, outcomes, steps, knobs, sketch)

    def _add_alike(self, alike: list[SketchLines]) -> None:
        """Add the lines of sketches of one form, as one family."""
        lines = [line for each in alike for line in each.lines]
        knobs = grouping.knobs_of(alike)
        if knobs is None:
            for line in lines:
                self._add_line(line)
            return
        outcomes = [outcome for each in alike for outcome in each.outcomes]
        positions = self._add_records(alike[0].task, lines, outcomes)
        sizes = [len(each.lines) for each in alike]
        choices = np.array([each.sketch.choices for each in alike], np.int64).repeat(sizes, axis=0)
        self.families.append(IndexedFamily(positions, alike[0].sketch.family(knobs, choices)))
        if self.piece.needs.sketches:
            ends = np.cumsum(sizes)
            for each, own, own_knobs in zip(alike, np.split(positions, ends), np.split(knobs, ends)):
                self.result.sketches.append(SketchRecords(own.tolist(), each.steps, own_knobs))

    def _add_line(self, line: CutLine) -> None:
        try:
            record = parse_record(line.text, line.number)
        except CostModelError as error:
            self.result.problems.append(Problem(line.number, f"{self.piece.path}:{line.number}: {error}."))
            return
        positions = self._add_records(self._task_number(record), [line], [LoggedOutcome(record.time, record.error)])
        try:
            graph = self.catalog.graph(record.key)
            steps, knobs = open_knobs(record.steps)
            check_notes(record, State(graph, record.steps).notes)
            sketch = separated(Structure(graph, record.target, steps))
        except CostModelError as error:
            self._add_fault(positions[0], error)
            return
        row = np.array([knobs], np.int64)
        self.families.append(IndexedFamily(positions, sketch.family(row)))
        if self.piece.needs.sketches:
            self.result.sketches.append(SketchRecords(positions.tolist(), steps, row))

    def _add_fault(self, position: int, error: CostModelError) -> None:
        """Count a record that cannot be lowered. All of a task's records that fail in one way share a message."""
        line = self.result.line[position]
        new = Problem(line, f"{self.piece.path}:{line}: {error}", records=0)
        cause = (self.result.task[position], str(error)[-_MESSAGE_TAIL:])
        known = self.faults.get(cause, new)
        self.faults[cause] = min(known, new)._replace(records=known.records + 1)

    def _task_number(self, record: Record) -> int:
        return self.result.tasks.setdefault((record.key, record.target), len(self.result.tasks))

    def _add_records(self, task: int, lines: list[CutLine], outcomes: list[LoggedOutcome]) -> np.ndarray:
        """Add some records of one task, and return their positions."""
        result = self.result
        start = len(result.line)
        result.line += [line.number for line in lines]
        result.task += [task] * len(lines)
        result.time += [outcome.time for outcome in outcomes]
        result.error += [outcome.error for outcome in outcomes]
        return np.arange(start, len(result.line))
