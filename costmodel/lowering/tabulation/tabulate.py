"""Lowers a sketch to tables that hold for any knobs, or a family to tables for the schedules that it has."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from costmodel.lowering.frames import family_frames, family_order
from costmodel.lowering.lower import lower
from costmodel.lowering.nest import Nest
from costmodel.lowering.tabulation.cells import TableCells, cells_of, graph_totals
from costmodel.lowering.tabulation.history import ProgramOrder, program_order
from costmodel.lowering.tabulation.registers import RegisterProgram, assemble
from costmodel.lowering.tabulation.tables import Bucket, OptionalFields, layout_of, padded
from costmodel.schedule.arith.batch import Vectors
from costmodel.schedule.arith.tape import Tape
from costmodel.schedule.choices import unpacked
from costmodel.schedule.family import Family, IndexedFamily, merged
from costmodel.schedule.program import KindName
from costmodel.schedule.sketch import Sketch, Structure
from costmodel.schedule.state import State
from costmodel.support.errors import CostModelError
from costmodel.support.garbage import garbage_collection_paused

if TYPE_CHECKING:
    import jax

_CACHE_LINE_BYTES = 64
_ALLOCATION_BYTES = 16 << 20

GivenRows: TypeAlias = dict[str, "np.ndarray | jax.Array"]
"""The rows `[schedule, row, column]` of each feature set that is computed from sketches and not from tables."""


class SketchTables(NamedTuple):
    """The tables of one sketch, for any knobs.

    `program` computes registers from knobs. `varying` names the register of each varying cell, and `static` holds the
    values of the other cells.
    """

    bucket: Bucket
    varying: np.ndarray | jax.Array
    static: np.ndarray | jax.Array
    program: RegisterProgram

    @property
    def kind(self) -> KindName:
        return KindName.LOOP_NESTS

    def padded(self, bucket: Bucket) -> SketchTables:
        """The same tables in a larger bucket."""
        cells = padded(np.concatenate([self.varying, self.static]), self.bucket, bucket)
        varying, static = np.split(cells, [layout_of(bucket).varying])
        program = self.program.padded(bucket.head, bucket.levels)
        return SketchTables(bucket, varying.astype(np.int32), static.astype(np.float32), program)


class FamilyTables(NamedTuple):
    """The tables of a family's schedules.

    `values` is `[value, schedule]`, and `cells` names the row of `values` that each cell holds.
    """

    bucket: Bucket
    cells: np.ndarray
    values: np.ndarray

    @property
    def size(self) -> int:
        """The number of schedules."""
        return self.values.shape[1]

    def padded(self, bucket: Bucket) -> FamilyTables:
        """The same tables in a larger bucket."""
        return FamilyTables(bucket, padded(self.cells, self.bucket, bucket), self.values)

    def field(self, name: str) -> np.ndarray:
        """The values of one field of `Tables`."""
        place = layout_of(self.bucket).places[name]
        return self.values[self.cells[place.start : place.stop].reshape(place.shape)]


class ScheduleTables(NamedTuple):
    """The tables of a batch of schedules.

    `cells` is `[cell, schedule]`. Each schedule has tables of its own, so they may be of any structure and task.
    """

    bucket: Bucket
    cells: np.ndarray | jax.Array
    given: GivenRows

    @property
    def kind(self) -> KindName:
        return KindName.LOOP_NESTS


class _InexactFamilyError(Exception):
    """The schedules of a family must be lowered one by one.

    Index terms that differ for the family may be equal for one of its schedules, whose region is then smaller.
    """


def tables_of(sketch: Sketch) -> SketchTables:
    """Lower a sketch with its knobs left open, into the smallest standard bucket."""
    return _sketch_tables(sketch.structure)


@lru_cache(maxsize=1024)
def _sketch_tables(structure: Structure) -> SketchTables:
    tape = Tape()
    nest = lower(State(structure.graph, structure.steps, tape), as_featurised=True)
    cells = cells_of(structure.graph, nest, program_order(nest), structure.target, OptionalFields.ALL)
    varying = layout_of(cells.bucket).varying
    program, registers = assemble(tape, cells.values[:varying])
    static = np.array(cells.values[varying:], np.float32)
    bucket = cells.bucket._replace(head=len(program.constants), levels=len(program.code))
    return SketchTables(bucket, registers, static, program).padded(bucket.rounded())


@garbage_collection_paused()
def family_tables(family: Family, fields: OptionalFields = OptionalFields.ALL) -> FamilyTables:
    """Lower all of a family's schedules at once, with no padding."""
    structure = family.structure
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        batch = Vectors(family.knobs)
        nest, order = _lower_family(family, batch)
        if family.size > 1 and any(lowered.widened for lowered in nest.stages.values()):
            raise _InexactFamilyError
        cells = cells_of(structure.graph, nest, order, structure.target, fields)
    return _evaluated(cells, batch, graph_totals(structure.graph))


def _evaluated(cells: TableCells, batch: Vectors, totals: dict[str, int]) -> FamilyTables:
    """Give each distinct value a row. The graph's totals get rows of their own, since the others are capped."""
    distinct = list(dict.fromkeys([0, 1, *cells.values]))
    row_of = {value: row for row, value in enumerate(distinct)}
    rows = np.fromiter(map(row_of.__getitem__, cells.values), np.int32, len(cells.values))
    values = batch.table([*distinct, *totals.values()])
    for row, (name, total) in enumerate(totals.items(), len(distinct)):
        values[row] = float(total)
        rows[cells.starts[name]] = row
    return FamilyTables(cells.bucket, rows, values)


def _lower_family(family: Family, batch: Vectors) -> tuple[Nest, ProgramOrder]:
    state = State(family.structure.graph, family.structure.steps, batch)
    if not family.choices.size:
        nest = lower(state, as_featurised=True)
        return nest, program_order(nest)
    choices = unpacked(state, family.choices)
    nest = lower(state, as_featurised=True, frames=family_frames(state, choices, batch))
    places = family_order(state, choices, batch)
    return nest, {lowered: places[lowered.stage] for lowered in nest.stages.values()}


def lowered(
    placed: IndexedFamily, fields: OptionalFields = OptionalFields.ALL
) -> Iterator[tuple[np.ndarray, FamilyTables | CostModelError]]:
    """Lower a family, and yield the positions of some of its schedules with their tables, until all are done.

    A family that cannot be lowered is halved until the schedule at fault is alone. That one gets its error.
    """
    size = placed.family.size
    try:
        yield placed.positions, family_tables(placed.family, fields)
    except _InexactFamilyError:
        for row in range(size):
            yield from lowered(placed.select(slice(row, row + 1)), fields)
    except (CostModelError, ArithmeticError) as error:
        if size > 1:
            yield from lowered(placed.select(slice(size // 2)), fields)
            yield from lowered(placed.select(slice(size // 2, None)), fields)
        elif isinstance(error, CostModelError):
            yield placed.positions, error
        else:
            raise


def all_lowered(
    families: Iterable[IndexedFamily], fields: OptionalFields = OptionalFields.ALL
) -> tuple[np.ndarray, Iterator[FamilyTables]]:
    """Each schedule's position in turn, and the tables, which are lowered as they are read. A fault then raises."""
    largest_first = sorted(merged(families), key=lambda placed: placed.family.size, reverse=True)

    def all_tables() -> Iterator[FamilyTables]:
        for placed in largest_first:
            for _, tables in lowered(placed, fields):
                if isinstance(tables, CostModelError):
                    raise tables
                yield tables

    return np.concatenate([placed.positions for placed in largest_first]), all_tables()


def side_by_side(parts: Sequence[FamilyTables], cells: np.ndarray, given: GivenRows) -> ScheduleTables:
    """Join the tables of families that share a bucket in `cells`, and repeat the last schedule until that is full."""
    _, size = cells.shape
    end = 0
    for part in parts:
        start, end = end, end + part.size
        part.values.take(part.cells, axis=0, out=cells[:, start:end], mode="clip")  # the default mode copies twice
    cells[:, end:] = cells[:, end - 1 : end]
    resized: GivenRows = {name: np.resize(rows, (size, *rows.shape[1:])) for name, rows in given.items()}
    return ScheduleTables(parts[0].bucket, cells, resized)


def empty_cells(bucket: Bucket, size: int) -> Iterator[np.ndarray]:
    """Yield an empty array `[cell, schedule]` for each chunk of `size` schedules, for as long as one is asked for.

    Each starts on a cache line, so that JAX on a CPU takes it without a copy. They are cut from large allocations,
    because the page faults of an allocation for each would take longer than filling it.
    """
    cells = layout_of(bucket).size
    length = cells * size * np.dtype(np.float32).itemsize
    pitch = math.ceil(length / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
    while True:
        memory = np.empty(max(pitch + _CACHE_LINE_BYTES, _ALLOCATION_BYTES), np.uint8)
        first = -memory.ctypes.data % _CACHE_LINE_BYTES
        for start in range(first, len(memory) - length, pitch):
            yield memory[start : start + length].view(np.float32).reshape(cells, size)
