"""Lowering a log's records to tables. They are grouped into families, and each family is lowered once.

Nothing here imports JAX, so it runs in light worker processes while the main one compiles.
"""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from costmodel.datasets.chunks import RECORDS_PER_CHUNK, Problem
from costmodel.datasets.logs import grouping
from costmodel.formats.catalog import Catalog, Definitions, check_notes
from costmodel.formats.log import CutShortError, Record, lines_of, parse_outcome, parse_record
from costmodel.hardware.target import Target
from costmodel.lowering.tabulation.tables import OptionalFields
from costmodel.lowering.tabulation.tabulate import FamilyTables, lowered
from costmodel.schedule.family import IndexedFamily, Separated, merged, separated
from costmodel.schedule.sketch import Structure
from costmodel.schedule.state import State
from costmodel.schedule.steps import Step, open_knobs
from costmodel.support.errors import CostModelError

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
    was_collecting = gc.isenabled()
    gc.disable()  # lowering makes many small objects that live until it ends, and tracing them would double its time
    try:
        result = _PieceLowerer(piece, definitions.catalog()).run()
        if len(result.line) > _RECORDS_WORTH_COLLECTING:
            gc.collect(0)  # the nests are cycles that hold long vectors, in too few objects to start a collection
        return result
    finally:
        if was_collecting:
            gc.enable()


class _CutLine(NamedTuple):
    """A line's number and text, with the `numbers` and the `result` that `grouping.cut` finds in it."""

    number: int
    text: str
    numbers: str
    result: str


class _PieceLowerer:
    """The state of `lower_piece`."""

    def __init__(self, piece: Piece, catalog: Catalog) -> None:
        self.piece = piece
        self.catalog = catalog
        self.result = LoweredPiece(piece.path)
        self.families: list[IndexedFamily] = []
        self.faults: dict[tuple[int, str], Problem] = {}

    def run(self) -> LoweredPiece:
        for group in self._lines_by_sketch():
            for line in self._add_group(group):
                self._add_line(line)
        for family in merged(self.families):
            for positions, tables in lowered(family, self.piece.needs.fields):
                if isinstance(tables, CostModelError):
                    self._add_fault(positions[0], tables)
                else:
                    self.result.families.append(LoweredFamily(positions, tables))
        self.result.problems = sorted([*self.result.problems, *self.faults.values()])
        return self.result

    def _lines_by_sketch(self) -> Iterable[list[_CutLine]]:
        path, part, parts, _, run = self.piece
        run = run or next(runs_of(path))
        groups: dict[str, list[_CutLine]] = {}
        for number, text in run.lines:
            if number // _STRIPE_LINES % parts == part:
                skeleton, numbers, result = grouping.cut(text)
                groups.setdefault(skeleton, []).append(_CutLine(number, text, numbers, result))
        if run.more:
            self.result.continues_after, _ = run.lines[-1]
        if run.fault and part == 0:
            self.result.problems.append(Problem(_AFTER_EVERY_LINE, run.fault, records=0))
        return groups.values()

    def _add_group(self, group: list[_CutLine]) -> list[_CutLine]:
        """Add the lines of one sketch, of which only the first is parsed. Returns those that must be parsed too."""
        plain: list[_CutLine] = []
        unusual: list[_CutLine] = []
        outcomes = []
        for line in group:
            outcome = parse_outcome(line.result)
            if outcome is None:
                unusual.append(line)
            else:
                plain.append(line)
                outcomes.append(outcome)
        if not plain:
            return group
        try:
            first = parse_record(plain[0].text)
            numbers = grouping.decode_numbers(first, [line.numbers for line in plain])
            if numbers is None:
                return group
            sketch = separated(Structure(self.catalog.graph(first.key), first.target, numbers.steps))
        except CostModelError:
            return group

        noted = numbers.extents[:, [numbers.split_columns[step] for step in sketch.notes]]
        fits_graph = ((noted == 0) | (noted == list(sketch.notes.values()))).all(1)
        task = self._task_number(first)
        positions = []
        for line, (time, error), fits in zip(plain, outcomes, fits_graph.tolist()):
            if fits:
                positions.append(self._add_record(line.number, task, time, error))
            else:
                unusual.append(line)
        if positions:
            self._add_schedules(positions, numbers.steps, sketch, numbers.knobs[fits_graph])
        return unusual

    def _add_line(self, line: _CutLine) -> None:
        try:
            record = parse_record(line.text, line.number)
        except CostModelError as error:
            self.result.problems.append(Problem(line.number, f"{self.piece.path}:{line.number}: {error}."))
            return
        position = self._add_record(line.number, self._task_number(record), record.time, record.error)
        try:
            graph = self.catalog.graph(record.key)
            steps, knobs = open_knobs(record.steps)
            check_notes(record, State(graph, record.steps).notes)
            sketch = separated(Structure(graph, record.target, steps))
            self._add_schedules([position], steps, sketch, np.array([knobs], np.int64))
        except CostModelError as error:
            self._add_fault(position, error)

    def _add_schedules(
        self, positions: list[int], steps: tuple[Step, ...], sketch: Separated, knobs: np.ndarray
    ) -> None:
        self.families.append(IndexedFamily(np.array(positions), sketch.family(knobs)))
        if self.piece.needs.sketches:
            self.result.sketches.append(SketchRecords(positions, steps, knobs))

    def _add_fault(self, position: int, error: CostModelError) -> None:
        """Count a record that cannot be lowered. All of a task's records that fail in one way share a message."""
        line = self.result.line[position]
        new = Problem(line, f"{self.piece.path}:{line}: {error}", records=0)
        cause = (self.result.task[position], str(error)[-_MESSAGE_TAIL:])
        known = self.faults.get(cause, new)
        self.faults[cause] = min(known, new)._replace(records=known.records + 1)

    def _task_number(self, record: Record) -> int:
        return self.result.tasks.setdefault((record.key, record.target), len(self.result.tasks))

    def _add_record(self, line: int, task: int, time: float, error: int) -> int:
        """Add a record, and return its position."""
        result = self.result
        result.line.append(line)
        result.task.append(task)
        result.time.append(time)
        result.error.append(error)
        return len(result.line) - 1
