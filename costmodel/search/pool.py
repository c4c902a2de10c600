"""What a search has scored so far, and what it may still spend. Every method works through this."""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from costmodel.schedule.sketch import Schedule, Sketch
from costmodel.search.objective import Objective
from costmodel.search.sketching.knobs import Knobs, NoValidScheduleError, domain_of, sample_knobs
from costmodel.search.sketching.sampling import Sample
from costmodel.search.sketching.space import Space

_RANKED = 400


class Candidate(NamedTuple):
    """A valid schedule and its score; higher is faster."""

    score: float
    schedule: Schedule


def register_tile(schedule: Schedule) -> tuple[int, ...]:
    """Each axis's innermost tile. Schedules that share it behave much alike."""
    groups = [group for group in domain_of(schedule.sketch).groups if not group.depths]
    tiled = [group for group in groups if len(group.columns) > 1] or groups
    return tuple(schedule.knobs[group.columns[0]] for group in tiled)


def single_tiles(schedule: Schedule) -> tuple[int, ...]:
    """The tiles of the loops that are split once, as a CPU's reductions are."""
    groups = (group for group in domain_of(schedule.sketch).groups if not group.depths and len(group.columns) == 1)
    return tuple(schedule.knobs[group.columns[0]] for group in groups)


class Pool:
    """Scoring one row of knobs, with or without its gradient, uses one of `evaluations`."""

    def __init__(self, space: Space, objective: Objective, evaluations: int, rng: np.random.Generator) -> None:
        self.space, self.objective, self.rng = space, objective, rng
        self.budget, self.spent = evaluations, 0
        self.scores: dict[Sketch, dict[tuple[int, ...], float]] = {}
        self.drawn: list[tuple[Sample, np.ndarray]] = []  # samples, with their scores
        self.refusals: dict[Sketch, NoValidScheduleError] = {}

    @property
    def left(self) -> int:
        return self.budget - self.spent

    @property
    def size(self) -> int:
        return sum(map(len, self.scores.values()))

    def rate(self, sketch: Sketch, knobs: Knobs) -> list[Candidate]:
        """Score those rows that are new and within the target's limits, as far as the budget goes."""
        if not self.objective.admits(sketch):
            return []
        known = self.scores.setdefault(sketch, {})
        rows = dict.fromkeys(map(tuple, knobs[domain_of(sketch).fits(knobs)].tolist()))
        knobs = np.array([row for row in rows if row not in known][: max(self.left, 0)], np.int64)
        return self.note(sketch, knobs, self.objective.score(sketch, knobs)) if len(knobs) else []

    def note(self, sketch: Sketch, knobs: Knobs, scores: np.ndarray) -> list[Candidate]:
        """Count some evaluations, keep their results, and return the valid ones."""
        self.spent += len(knobs)
        found = dict(zip(map(tuple, knobs.tolist()), scores.tolist()))
        self.scores.setdefault(sketch, {}).update(found)
        return [Candidate(score, Schedule(sketch, row)) for row, score in found.items() if score > -np.inf]

    def add(self, schedules: Iterable[Schedule]) -> None:
        rows: dict[Sketch, list[tuple[int, ...]]] = {}
        for schedule in schedules:
            rows.setdefault(schedule.sketch, []).append(schedule.knobs)
        for sketch, knobs in rows.items():
            self.rate(sketch, np.array(knobs, np.int64))

    def sample(self, sketch: Sketch, count: int) -> Knobs:
        """Random valid knobs; none if the sketch has none."""
        try:
            if sketch not in self.refusals:
                return sample_knobs(sketch, count, self.rng)
        except NoValidScheduleError as error:
            self.refusals[sketch] = error
        return np.ones((0, len(sketch.knobs)), np.int64)

    def best(self, count: int, sketch: Sketch | None = None) -> list[Candidate]:
        """The best candidates, best first.

        Equal scores mean equal loop nests, so only one schedule of each score is kept.
        """
        distinct = {
            score: (each, row)
            for each, known in reversed(self.scores.items())
            if sketch in (None, each)
            for row, score in known.items()
            if score > -np.inf
        }
        found = {score: Schedule(*distinct[score]) for score in heapq.nlargest(count, distinct)}
        for drawn, scores in self.drawn if sketch is None else ():
            best = np.unique(-scores, return_index=True)[1][:count]
            best = best[scores[best] > -np.inf]
            found = dict(zip(scores[best].tolist(), drawn.schedules(best))) | found
        return [Candidate(score, found[score]) for score in heapq.nlargest(count, found)]

    def leaders(self, count: int) -> list[Candidate]:
        """The best schedule of each register tile, best first."""
        found: dict[tuple[int, ...], Candidate] = {}
        for candidate in self.best(_RANKED):
            found.setdefault(register_tile(candidate.schedule), candidate)
        return list(found.values())[:count]

    def carried(self, schedules: Sequence[Schedule], sketch: Sketch) -> Knobs:
        """Other sketches' knobs as this one's. They are matched by name, and any others are drawn at random."""
        domain, column = domain_of(sketch), {knob.name: n for n, knob in enumerate(sketch.knobs)}
        knobs = domain.draw(len(schedules), self.rng)
        for row, schedule in zip(knobs, schedules):
            for knob, value in zip(schedule.sketch.knobs, schedule.knobs):
                if knob.name in column:
                    row[column[knob.name]] = value
        return domain.nearest(domain.places(knobs))

    def failure(self) -> NoValidScheduleError:
        """Why nothing is valid."""
        for sketch, known in self.scores.items():
            if known:
                reason = self.objective.explain(sketch, np.array(list(known), np.int64))
                return NoValidScheduleError(f"{sketch.graph.key[:200]}: {reason}")
        for drawn, _ in self.drawn:
            first = drawn.schedules(np.arange(1))[0]
            reason = self.objective.explain(first.sketch, np.array([first.knobs], np.int64))
            return NoValidScheduleError(f"{first.sketch.graph.key[:200]}: {reason}")
        return next(iter(self.refusals.values()), NoValidScheduleError("Nothing was scored. Allow more evaluations."))
