"""The CPU's final pass (`cpu.finish`), for many random schedules of one tiling structure at once.

A question's options depend on few of the earlier answers. So schedules are grouped by those answers, the functions in
`cpu` give the options once for each group, and the answers are drawn as arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from costmodel.schedule.choices import (
    FUSED,
    NO_PRAGMA,
    ROOT,
    Choices,
    FamilyChoices,
    choices_of,
    is_threaded,
    looping,
    packed,
)
from costmodel.schedule.family import Family
from costmodel.schedule.knobs import UNROLL_DEPTHS
from costmodel.schedule.sketch import Sketch, Structure
from costmodel.schedule.stage import Stage
from costmodel.schedule.steps import Annotation, ComputeInline
from costmodel.search.sketching import cpu
from costmodel.search.sketching.knobs import Domain, Knobs

ABSENT = -1
"""Stands for the answer to a question that was not asked, and for a knob that a sketch does not have."""

_INLINE = -2
_PerSchedule = Int[np.ndarray, " schedule"]


class DrawnFamily(NamedTuple):
    """A family, and for each of its schedules the answers that make its sketch, and that sketch's knobs."""

    family: Family
    answers: Int[np.ndarray, "schedule question"]
    knobs: Int[np.ndarray, "schedule knob"]

    def select(self, rows: np.ndarray) -> "DrawnFamily":
        return DrawnFamily(self.family.select(rows), self.answers[rows], self.knobs[rows])


class _Location(NamedTuple):
    """Where a stage is computed: its host's number, `ROOT` or `_INLINE`; and the number of loops around it there."""

    host: int
    outside: int = 0


_AT_ROOT = _Location(ROOT)

_Placement = dict[int, _Location]
"""The locations of some stages, by their numbers."""


class _AnnotationOptions(NamedTuple):
    """How one stage may be annotated in one placement."""

    vector_position: int
    """The position of the loop that may be vectorised, after any split for that; or `ABSENT`."""
    splits: bool
    """Whether the loop is split before it is vectorised."""
    parallel_if_vectorized: list[int]
    parallel_if_scalar: list[int]


_NO_OPTIONS = _AnnotationOptions(ABSENT, False, [], [])


class _DrawnStage(NamedTuple):
    """One stage's choices in many schedules, with the answers that chose its annotations."""

    choices: FamilyChoices
    was_split: Bool[np.ndarray, " schedule"]
    answers: list[_PerSchedule]


def can_place(sketch: Sketch) -> bool:
    """Whether the rules left a sketch plain enough for a `Placer`: with no threads, and no unroll pragma."""
    if sketch.target.gpu or is_threaded(sketch.state):
        return False
    return all(loop.unroll is None for stage in sketch.state.stages for loop in stage.loops)


class Placer:
    """Draws the compute locations, the annotations and the knobs of a sketch that the rules have made.

    It takes the sketch over, and moves its stages in place to ask about each placement. Its families' structures split
    every long loop. A schedule that does not has the length 1, which gives the same nest.
    """

    def __init__(self, sketch: Sketch, odds: Callable[[int], np.ndarray]) -> None:
        self._sketch = sketch
        self._odds = odds
        self._initial = {number: _Location(own.host, own.outside) for number, own in choices_of(sketch.state).items()}
        self._free = [sketch.state.stages.index(stage) for stage in cpu.free_stages(sketch)]
        self._split_sketch = sketch.copy()
        self._long_loops: dict[int, int] = {}  # the position of the loop, by stage
        for number, stage in looping(self._split_sketch.state).items():
            loop = cpu.long_loop(stage)
            if loop:
                self._long_loops[number] = stage.loops.index(loop)
                self._split_sketch.split(loop, None)
        self._stages = looping(self._split_sketch.state)
        self._domain = Domain(self._split_sketch)
        self._locations = cache(self._find_locations)
        self._annotation_options = cache(self._find_annotation_options)

    def draw(self, count: int, rng: np.random.Generator) -> Iterator[DrawnFamily]:
        """Draw `count` schedules, as one family for each set of inlined stages."""
        placements, placement_of, answers = self._draw_placements(count, rng)
        tiles = self._domain.draw(count, rng)
        stages = {number: self._draw_stage(number, placements, placement_of, rng) for number in self._stages}
        inlined_sets = [_inlined_stages(placement) for placement in placements]
        for inlined in dict.fromkeys(inlined_sets):
            is_member = np.array([other == inlined for other in inlined_sets])
            yield self._family(inlined, tiles, stages, answers).select(np.flatnonzero(is_member[placement_of]))

    def _draw_placements(
        self, count: int, rng: np.random.Generator
    ) -> tuple[list[_Placement], _PerSchedule, list[_PerSchedule]]:
        """Place the free stages in turn. Returns the distinct placements, which one each schedule has, and answers."""
        chosen: list[tuple[_Location, ...]] = [()]
        placement_of = np.zeros(count, int)
        answers = []
        for _ in self._free:
            options = [self._locations(earlier) for earlier in chosen]
            option_counts = np.array([len(locations) for locations in options])
            answer = self._draw_answers(option_counts[placement_of], rng)
            answers.append(answer)
            radix = int(option_counts.max())
            codes, placement_of = _unique_small(placement_of * radix + answer)
            pairs = [divmod(code, radix) for code in codes]
            chosen = [(*chosen[earlier], options[earlier][option]) for earlier, option in pairs]
        return [self._initial | dict(zip(self._free, locations)) for locations in chosen], placement_of, answers

    def _family(
        self, inlined: tuple[int, ...], tiles: Knobs, stages: dict[int, _DrawnStage], answers: list[_PerSchedule]
    ) -> DrawnFamily:
        """All the drawn schedules, as if each inlined these stages. `answers` are those that placed the stages."""
        kept = {number: stage for number, stage in stages.items() if number not in inlined}
        first_length = len(self._sketch.knobs)
        family_knobs = [tiles[:, :first_length]]
        sketch_knobs = [tiles[:, :first_length]]
        for number, length in zip(self._long_loops, tiles.T[first_length:]):
            if number in kept:
                family_knobs.append(np.where(kept[number].was_split, length, 1))
                sketch_knobs.append(np.where(kept[number].was_split, length, ABSENT))
        sketch_knobs += [stage.choices.depth for number, stage in kept.items() if _has_pragma(self._stages[number])]
        choices = packed(stage.choices for stage in kept.values())
        answers = answers + [answer for stage in kept.values() for answer in stage.answers]
        return DrawnFamily(
            family=Family(self._structure(inlined), np.column_stack(family_knobs), np.array(choices, np.int32).T),
            answers=np.array(answers, np.int16).T,
            knobs=np.column_stack(sketch_knobs),
        )

    def _structure(self, inlined: tuple[int, ...]) -> Structure:
        """The sketch with these stages inlined, and with the long loop of every other stage split."""
        graph, target, steps = self._sketch.structure
        splits = [split for split in self._split_sketch.steps[len(steps) :] if split.stage not in inlined]
        return Structure(graph, target, (*steps, *map(ComputeInline, inlined), *splits))

    def _after_splits(self, location: _Location) -> _Location:
        """The same location in the structure, where the host's long loop has become two."""
        long_loop = self._long_loops.get(location.host)
        if long_loop is not None and location.outside > long_loop + 1:
            return _Location(location.host, location.outside + 1)
        return location

    def _draw_stage(
        self, number: int, placements: Sequence[_Placement], placement_of: _PerSchedule, rng: np.random.Generator
    ) -> _DrawnStage:
        """Draw which of a stage's loops is vectorised, how many are fused and made parallel, and its unroll depth."""
        stage = self._stages[number]
        count = len(placement_of)
        options = [self._options_in(placement, number) for placement in placements]

        vector_position = np.array([option.vector_position for option in options])[placement_of]
        vector_answer = self._draw_answers(np.where(vector_position == ABSENT, 0, len(cpu.VECTORIZE_OPTIONS)), rng)
        vectorized = vector_answer == cpu.VECTORIZE_OPTIONS.index(True)
        was_split = vectorized & np.array([option.splits for option in options])[placement_of]

        lists = [option.parallel_if_vectorized for option in options]
        lists += [option.parallel_if_scalar for option in options]
        list_of = np.where(vectorized, placement_of, placement_of + len(options))
        parallel_answer = self._draw_answers(np.array([len(counts) for counts in lists])[list_of], rng)
        width = max(map(len, lists)) + 1  # so that the answer ABSENT picks a 0 at the end of its row
        table = np.array([counts + [0] * (width - len(counts)) for counts in lists])
        fused_count = table[list_of, parallel_answer]
        if number in self._long_loops:  # the structure has one loop more than a schedule that does not split
            fused_count[~was_split & (fused_count > self._long_loops[number] + 1)] += 1

        # NumPy converts an enum's member slowly, so it gets the values.
        kinds = np.array([loop.kind.value for loop in stage.loops], np.int8)[:, None].repeat(count, axis=1)
        position = np.arange(len(kinds))[:, None]
        kinds[vectorized & (position == vector_position)] = Annotation.VECTORIZE.value
        kinds[position < fused_count] = FUSED
        kinds[:1, fused_count > 0] = Annotation.PARALLEL.value

        pragma = np.full(count, NO_PRAGMA)
        depth = np.zeros(count, int)
        if _has_pragma(stage):
            pragma[:] = 0
            depth = rng.choice(UNROLL_DEPTHS, count)
        hosts, outside = np.array([self._after_splits(placement[number]) for placement in placements]).T
        choices = Choices(hosts[placement_of], outside[placement_of], pragma, depth, kinds)
        return _DrawnStage(choices, was_split, [vector_answer, parallel_answer])

    def _draw_answers(self, option_counts: _PerSchedule, rng: np.random.Generator) -> _PerSchedule:
        """Draw each schedule's answer to a question with so many options. With none, the answer is `ABSENT`."""
        thresholds = _thresholds(self._odds, int(option_counts.max())).take(option_counts, axis=1)
        return ABSENT + (thresholds <= rng.random(len(option_counts))).sum(0)

    def _find_locations(self, earlier: tuple[_Location, ...]) -> list[_Location]:
        """The options for the next free stage, once those before it are at these locations."""
        stages = self._move_stages(self._sketch, dict(zip(self._free, earlier)))
        stage = stages[self._free[len(earlier)]]
        locations = []
        for option in cpu.compute_locations(self._sketch, stage):
            if isinstance(option, str):
                locations.append(_Location(ROOT if option == "root" else _INLINE))
            else:
                locations.append(_Location(stages.index(option.stage), option.stage.loops.index(option) + 1))
        return locations

    def _options_in(self, placement: _Placement, number: int) -> _AnnotationOptions:
        """A stage's options. They depend only on its own location, and on those of the stages that it hosts."""
        if placement[number].host == _INLINE:
            return _NO_OPTIONS
        guests = [(guest, location) for guest, location in placement.items() if location.host == number]
        return self._annotation_options(number, placement[number], tuple(guests))

    def _find_annotation_options(
        self, number: int, location: _Location, guests: tuple[tuple[int, _Location], ...]
    ) -> _AnnotationOptions:
        placement = {number: location, **dict(guests)}
        sketch = self._sketch
        stage = self._move_stages(sketch, placement)[number]
        loop = cpu.vector_loop(sketch, stage)
        parallel_if_scalar = cpu.parallel_counts(sketch, stage)
        if loop is None:
            return _AnnotationOptions(ABSENT, False, [], parallel_if_scalar)
        position = stage.loops.index(loop)
        splits = loop is cpu.long_loop(stage)
        if splits:
            sketch = self._split_sketch
            stage = self._move_stages(sketch, placement)[number]
            position += 1
        stage.loops[position].kind = Annotation.VECTORIZE
        parallel_if_vectorized = cpu.parallel_counts(sketch, stage)
        stage.loops[position].kind = Annotation.SERIAL
        return _AnnotationOptions(position, splits, parallel_if_vectorized, parallel_if_scalar)

    def _move_stages(self, sketch: Sketch, placement: _Placement) -> list[Stage]:
        """Move a sketch's free stages to their locations, or else to the root, and return all its stages."""
        stages = sketch.state.stages
        for number in self._free:
            host, outside = placement.get(number, _AT_ROOT)
            stages[number].inlined = host == _INLINE
            stages[number].attach = stages[host].loops[outside - 1] if outside else None
        return stages


@lru_cache(maxsize=64)
def _thresholds(odds: Callable[[int], np.ndarray], most_options: int) -> Float[np.ndarray, "answer options"]:
    """The least uniform number that gives each answer, for any number of options up to the most."""
    thresholds = np.full((most_options, most_options + 1), np.inf)
    for options in range(1, most_options + 1):
        chances = odds(options)
        thresholds[:options, options] = chances.cumsum() - chances
    return thresholds


def _has_pragma(stage: Stage) -> bool:
    return bool(stage.loops and stage.definition.reducer)


def _inlined_stages(placement: _Placement) -> tuple[int, ...]:
    return tuple(number for number, location in placement.items() if location.host == _INLINE)


def _unique_small(codes: _PerSchedule) -> tuple[list[int], _PerSchedule]:
    """The distinct codes and the index of each code among them, as `np.unique` gives, but without sorting."""
    occurs = np.bincount(codes) > 0
    return np.flatnonzero(occurs).tolist(), (occurs.cumsum() - 1)[codes]
