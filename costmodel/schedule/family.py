"""Families: schedules that share a tiling structure, held as arrays so that one lowering serves them all."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from costmodel.schedule.choices import (
    Choices,
    ScheduleChoices,
    choices_of,
    chosen,
    is_threaded,
    movable,
    packed,
    unpacked,
)
from costmodel.schedule.optional_splits import OptionalSplit, optional_splits, with_unit_loop
from costmodel.schedule.sketch import Deferred, Schedule, Sketch, Structure
from costmodel.schedule.state import State
from costmodel.schedule.steps import Pragma, knob_count
from costmodel.support.errors import CostModelError

LARGEST_FAMILY = 8192
"""Enough schedules to hide the cost of the Python that lowers them, and few enough to stay in the cache."""

_DEPTH_COLUMN = Choices._fields.index("depth")


class Family(NamedTuple):
    """The schedules of one task that share a tiling structure.

    `knobs` is `[schedule, knob]`. `choices` is `[schedule, choice]`, and has no columns if the structure's own attach
    points, fusions and annotations hold for all.
    """

    structure: Structure
    knobs: np.ndarray
    choices: np.ndarray

    @classmethod
    def of(cls, structure: Structure, knobs: np.ndarray) -> Family:
        """The schedules of one sketch, which make no choices."""
        return cls(structure, knobs, np.zeros((len(knobs), 0), np.int32))

    @property
    def size(self) -> int:
        """The number of schedules."""
        return len(self.knobs)

    def select(self, rows: np.ndarray | slice) -> Family:
        """Some of the schedules."""
        return Family(self.structure, self.knobs[rows], self.choices[rows])


class IndexedFamily(NamedTuple):
    """A family, with the position that each of its schedules has in the caller's list."""

    positions: np.ndarray
    family: Family

    def select(self, rows: np.ndarray | slice) -> IndexedFamily:
        """Some of the schedules."""
        return IndexedFamily(self.positions[rows], self.family.select(rows))


_Groups = dict[Structure, list[IndexedFamily]]


def merged(parts: Iterable[IndexedFamily], most: int = LARGEST_FAMILY) -> list[IndexedFamily]:
    """Regroup schedules into as few families as possible, of about equal size and at most `most` schedules each."""
    with_choices: _Groups = {}
    without_choices: _Groups = {}
    for part in parts:
        groups = with_choices if part.family.choices.size else without_choices
        groups.setdefault(part.family.structure, []).append(part)
    _join_across_splits(with_choices)
    families: list[IndexedFamily] = []
    for group in [*with_choices.values(), *without_choices.values()]:
        whole = _concatenated(group)
        total = whole.family.size
        size = math.ceil(total / math.ceil(total / most))
        families += [whole.select(slice(start, start + size)) for start in range(0, total, size)]
    return families


def _join_across_splits(groups: _Groups) -> None:
    """Move each group into one whose structure differs only by having an optional split, if there is any."""
    for structure in sorted(groups, key=lambda each: len(each.steps)):
        for split in optional_splits(structure, groups):
            positions, family = _concatenated(groups.pop(split.unsplit))
            groups[structure].append(IndexedFamily(positions, _split_by_one(family, structure, split)))


def _split_by_one(family: Family, structure: Structure, split: OptionalSplit) -> Family:
    """The same schedules in the structure that has the split."""
    state, _ = _state_and_choices(family.structure)
    choices = with_unit_loop(unpacked(state, family.choices), split)
    return Family(structure, np.insert(family.knobs, split.knob, 1, axis=1), np.array(packed(choices)).T)


def _concatenated(parts: list[IndexedFamily]) -> IndexedFamily:
    positions = np.concatenate([part.positions for part in parts])
    knobs = np.concatenate([part.family.knobs for part in parts])
    choices = np.concatenate([part.family.choices for part in parts])
    return IndexedFamily(positions, Family(parts[0].family.structure, knobs, choices))


class Separated(NamedTuple):
    """A sketch, separated into a tiling structure and one row of choices.

    Attributes:
        kept: The numbers of the sketch's knobs that belong to the structure.
        depths: For each unroll depth, its column among the choices and the knob that fills it.
        notes: As `State.notes`, by the numbers of the sketch's steps.
    """

    structure: Structure
    choices: Sequence[int]
    kept: list[int]
    depths: list[tuple[int, int]]
    notes: dict[int, int]

    def family(self, knobs: np.ndarray, other_choices: np.ndarray | None = None) -> Family:
        """This sketch's schedules with the knobs `[schedule, knob]`, and perhaps a row of `other_choices` for each."""
        choices = np.empty((len(knobs), len(self.choices)), np.int64)
        choices[:] = self.choices if other_choices is None else other_choices
        for column, knob in self.depths:
            choices[:, column] = knobs[:, knob]
        return Family(self.structure, knobs.take(self.kept, axis=1), choices)


def separated(sketch: Structure) -> Separated:
    """Take a sketch's choices out of its steps, as far as that is possible. A step that does not fit raises."""
    if sketch.target.gpu:
        return _unseparated(sketch)
    moves = movable(sketch.steps)
    fixed_steps = [number for number, moved in enumerate(moves) if not moved]
    structure = Structure(sketch.graph, sketch.target, tuple(sketch.steps[number] for number in fixed_steps))
    try:
        state, start = _state_and_choices(structure)
    except CostModelError:  # its step number counts the structure's steps, so let the whole sketch raise
        return _unseparated(sketch)
    choices = chosen(state, start, itertools.compress(sketch.steps, moves)) if start else None
    if choices is None:
        return _unseparated(sketch)

    kept, depth_knobs = _knob_roles(sketch, moves)
    row: list[int] = []
    depths = []
    for stage, of_stage in choices.items():
        if stage in depth_knobs:
            depths.append((len(row) + _DEPTH_COLUMN, depth_knobs[stage]))
        row += packed([of_stage])
    notes = {fixed_steps[step]: extent for step, extent in state.notes.items()}
    return Separated(structure, row, kept, depths, notes)


def _unseparated(sketch: Structure) -> Separated:
    """A sketch as its own tiling structure, with no choices."""
    state, _ = _state_and_choices(sketch)
    knobs = sum(map(knob_count, sketch.steps))
    return Separated(sketch, choices=(), kept=list(range(knobs)), depths=[], notes=state.notes)


def _knob_roles(sketch: Structure, moves: list[bool]) -> tuple[list[int], dict[int, int]]:
    """The knobs of the steps that stay in the structure, and each stage's knob for the depth of a moved pragma."""
    kept: list[int] = []
    depth_knobs = {}
    knob = 0
    for step, moved in zip(sketch.steps, moves):
        if not moved:
            count = knob_count(step)
            kept += range(knob, knob + count)
            knob += count
        elif isinstance(step, Pragma):
            depth_knobs[step.stage] = knob
            knob += 1
    return kept, depth_knobs


@lru_cache(maxsize=256)
def _state_and_choices(structure: Structure) -> tuple[State, dict[int, ScheduleChoices] | None]:
    """The state after a structure's steps and, if it can take choices, those that leave it as it is."""
    state = State(structure.graph, structure.steps)
    if structure.target.gpu or is_threaded(state):
        return state, None
    return state, choices_of(state)


def families_of(schedules: Sequence[Schedule]) -> list[IndexedFamily]:
    """Group any schedules into families. A schedule that is deferred stays so."""
    deferred: defaultdict[Deferred, dict[int, int]] = defaultdict(dict)  # each position's row
    by_sketch: dict[Sketch, list[int]] = {}
    for position, schedule in enumerate(schedules):
        origin = schedule.origin
        if origin:
            source, row = origin
            deferred[source][position] = row
        else:
            by_sketch.setdefault(schedule.sketch, []).append(position)

    families = []
    for source, row_at in deferred.items():
        positions, rows = np.array([list(row_at), list(row_at.values())])
        families.append(IndexedFamily(positions, source.family.select(rows)))
    by_structure: dict[Structure, list[int]] = {}
    for sketch, members in by_sketch.items():
        by_structure.setdefault(sketch.structure, []).extend(members)
    for structure, members in by_structure.items():
        knobs = np.array([schedules[position].knobs for position in members], np.int64)
        families.append(IndexedFamily(np.array(members), separated(structure).family(knobs)))
    return families
