"""The CPU's final pass (`cpu.finish`), for many random schedules of one tiling structure at once.

A question's options depend on few of the earlier answers. So schedules are grouped by those answers, the functions in
`cpu` give the options once for each group, and the answers are drawn as arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from costmodel.schedule.choices import FUSED, NO_PRAGMA, ROOT, Choices, choices_of, is_threaded, looping, packed
from costmodel.schedule.family import Family
from costmodel.schedule.knobs import UNROLL_DEPTHS
from costmodel.schedule.sketch import Sketch
from costmodel.schedule.stage import Stage
from costmodel.schedule.steps import Annotation
from costmodel.search.sketching import cpu
from costmodel.search.sketching.knobs import Domain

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


class _DrawnAnnotations(NamedTuple):
    """One stage's annotations in many schedules, with the answers that chose them."""

    kinds: Int[np.ndarray, "loop schedule"]
    was_split: Bool[np.ndarray, " schedule"]
    answers: list[_PerSchedule]


def can_place(sketch: Sketch) -> bool:
    """Whether the rules left a sketch plain enough for a `Placer`: with no threads, and no unroll pragma."""
    if sketch.target.gpu or is_threaded(sketch.state):
        return False
    return all(loop.unroll is None for stage in sketch.state.stages for loop in stage.loops)


class Placer:
    """Draws the compute locations, the annotations and the knobs of a sketch that the rules have made.

    It takes the sketch over, and moves its stages in place to ask about each placement.
    """

    def __init__(self, sketch: Sketch, odds: Callable[[int], np.ndarray]) -> None:
        self._sketch = sketch
        self._thresholds = cache(lambda options: odds(options).cumsum()[:-1])
        self._initial = {number: _Location(own.host, own.outside) for number, own in choices_of(sketch.state).items()}
        self._free = [sketch.state.stages.index(stage) for stage in cpu.free_stages(sketch)]
        self._long_loops: dict[int, int] = {}  # the position of the loop, by stage
        for number, stage in looping(sketch.state).items():
            loop = cpu.long_loop(stage)
            if loop:
                self._long_loops[number] = stage.loops.index(loop)
        self._locations = cache(self._find_locations)
        self._annotation_options = cache(self._find_annotation_options)
        self._structure = cache(self._build_structure)
        self._domain = cache(lambda inlined: Domain(self._structure(inlined)))

    def draw(self, count: int, rng: np.random.Generator) -> Iterator[DrawnFamily]:
        """Draw `count` schedules, as one family for each set of inlined stages."""
        placements, placement_of, answers = self._draw_placements(count, rng)
        inlined_sets = [_inlined_stages(placement) for placement in placements]
        for inlined in dict.fromkeys(inlined_sets):
            is_member = np.array([other == inlined for other in inlined_sets])
            members = [self._initial | placements[number] for number in np.flatnonzero(is_member)]
            rows = np.flatnonzero(is_member[placement_of])
            member_of = (is_member.cumsum() - 1)[placement_of[rows]]
            yield self._draw_family(inlined, members, member_of, [answer[rows] for answer in answers], rng)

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
        return [dict(zip(self._free, locations)) for locations in chosen], placement_of, answers

    def _draw_family(
        self,
        inlined: tuple[int, ...],
        placements: list[_Placement],
        placement_of: _PerSchedule,
        answers: list[_PerSchedule],
        rng: np.random.Generator,
    ) -> DrawnFamily:
        """Draw the knobs and annotations of schedules that inline the same stages.

        Their structure splits every long loop. A schedule that does not has the length 1, which gives the same nest.
        """
        sketch = self._structure(inlined)
        count = len(placement_of)
        tiles = self._domain(inlined).draw(count, rng)
        knobs = tiles.copy()
        split_column = len(self._sketch.knobs)
        choices = []
        unroll_depths = []
        for number, stage in looping(sketch.state).items():
            kinds = np.zeros((0, count), np.int8)
            pragma = np.full(count, NO_PRAGMA)
            depth = np.zeros(count, int)
            if stage.loops:
                annotations = self._draw_annotations(number, stage, placements, placement_of, rng)
                kinds = annotations.kinds
                answers += annotations.answers
                if number in self._long_loops:
                    tiles[~annotations.was_split, split_column] = 1
                    knobs[~annotations.was_split, split_column] = ABSENT
                    split_column += 1
                if stage.definition.reducer:
                    pragma[:] = 0
                    depth = rng.choice(UNROLL_DEPTHS, count)
                    unroll_depths.append(depth)
            hosts, outside = np.array([self._after_splits(placement[number]) for placement in placements]).T
            choices.append(Choices(hosts[placement_of], outside[placement_of], pragma, depth, kinds))
        return DrawnFamily(
            family=Family(sketch.structure, tiles, np.array(packed(choices), np.int32).T),
            answers=np.array(answers, np.int16).reshape(-1, count).T,
            knobs=np.column_stack([knobs, *unroll_depths]),
        )

    def _after_splits(self, location: _Location) -> _Location:
        """The same location in the structure, where the host's long loop has become two."""
        long_loop = self._long_loops.get(location.host)
        if long_loop is not None and location.outside > long_loop + 1:
            return _Location(location.host, location.outside + 1)
        return location

    def _draw_annotations(
        self,
        number: int,
        stage: Stage,
        placements: Sequence[_Placement],
        placement_of: _PerSchedule,
        rng: np.random.Generator,
    ) -> _DrawnAnnotations:
        """Draw which of a stage's loops is vectorised, and how many are fused and made parallel."""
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

        kinds = np.repeat(np.array([[loop.kind] for loop in stage.loops], np.int8), len(placement_of), axis=1)
        position = np.arange(len(kinds))[:, None]
        kinds[vectorized & (position == vector_position)] = Annotation.VECTORIZE
        kinds[position < fused_count] = FUSED
        kinds[0, fused_count > 0] = Annotation.PARALLEL
        return _DrawnAnnotations(kinds, was_split, [vector_answer, parallel_answer])

    def _draw_answers(self, option_counts: _PerSchedule, rng: np.random.Generator) -> _PerSchedule:
        """Draw each schedule's answer to a question with so many options. With none, the answer is `ABSENT`."""
        answers = np.full(len(option_counts), ABSENT)
        for options in np.flatnonzero(np.bincount(option_counts)).tolist():
            if options:
                rows = np.flatnonzero(option_counts == options)
                answers[rows] = self._thresholds(options).searchsorted(rng.random(len(rows)))
        return answers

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
        guests = tuple((guest, location) for guest, location in placement.items() if location.host == number)
        return self._annotation_options(number, placement[number], guests)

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
            sketch = self._structure(())
            stage = self._move_stages(sketch, placement)[number]
            position += 1
        stage.loops[position].kind = Annotation.VECTORIZE
        parallel_if_vectorized = cpu.parallel_counts(sketch, stage)
        stage.loops[position].kind = Annotation.SERIAL
        self._move_stages(sketch, {})
        return _AnnotationOptions(position, splits, parallel_if_vectorized, parallel_if_scalar)

    def _move_stages(self, sketch: Sketch, placement: _Placement) -> list[Stage]:
        """Move a sketch's free stages to their locations, or else to the root, and return all its stages."""
        stages = sketch.state.stages
        for number in self._free:
            host, outside = placement.get(number, _Location(ROOT))
            stages[number].inlined = host == _INLINE
            stages[number].attach = stages[host].loops[outside - 1] if outside else None
        return stages

    def _build_structure(self, inlined: tuple[int, ...]) -> Sketch:
        """The sketch with these stages inlined, and with the long loop of every other stage split."""
        sketch = self._sketch.copy()
        for number in inlined:
            sketch.compute_inline(number)
        for number, position in self._long_loops.items():
            if number not in inlined:
                sketch.split(sketch.loops(number)[position], None)
        return sketch


def _inlined_stages(placement: _Placement) -> tuple[int, ...]:
    return tuple(number for number, location in placement.items() if location.host == _INLINE)


def _unique_small(codes: _PerSchedule) -> tuple[list[int], _PerSchedule]:
    """The distinct codes and the index of each code among them, as `np.unique` gives, but without sorting."""
    occurs = np.bincount(codes) > 0
    return np.flatnonzero(occurs).tolist(), (occurs.cumsum() - 1)[codes]
