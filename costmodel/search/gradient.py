"""Gradient search: rounds of descent over the knobs, with the discrete choices searched in between."""

import itertools

import numpy as np

from costmodel.schedule.sketch import Sketch
from costmodel.search.descent import STARTS, STEPS
from costmodel.search.evolution import random_search
from costmodel.search.knobs import Knobs, domain_of
from costmodel.search.pool import Candidate, Pool

_FRONT, _FRESH_SAMPLE, _NEIGHBOURS, _PATIENCE = 4, 16, 10, 3
_FURTHER_SPLITS = (0.5, 0.15)
"""The chances that a move changes a second split, and a third."""


def gradient_search(pool: Pool) -> None:
    """Climb from the best of a random sample; then, while the budget lasts, from fresh samples."""
    random_search(pool, 1 / 8)
    front, idle = pool.best(_FRONT), 0
    while pool.left > 0 and idle < 8:
        before = pool.size
        _climb(pool, front)
        sketch = pool.space.build(rng=pool.rng)
        if pool.rng.random() < 0.5 and (best := pool.best(1)):
            sketch = best[0].schedule.sketch
        front = _leaders(pool.rate(sketch, pool.sample(sketch, _FRESH_SAMPLE)))
        idle = 0 if pool.size > before else idle + 1


def _climb(pool: Pool, front: list[Candidate]) -> None:
    """Descend over the knobs, then try the best knobs in the neighbouring sketches, until neither gains any more."""
    idle = 0
    while front and pool.left > 0 and idle < _PATIENCE:
        reached, sketch = front[0].score, front[0].schedule.sketch
        starts = np.unique(pool.carried([each.schedule for each in front], sketch), axis=0)
        front = _leaders(front + _descend(pool, sketch, starts))
        near = pool.space.changes(sketch)
        for n in pool.rng.permutation(len(near))[:_NEIGHBOURS]:
            leader = front[0].schedule
            other = pool.space.changed(leader.sketch, near[n])
            front = _leaders(front + pool.rate(other, pool.carried([leader], other)))
        idle = idle + 1 if front[0].score <= reached else 0


def _leaders(candidates: list[Candidate]) -> list[Candidate]:
    distinct = {each.score: each for each in reversed(candidates)}
    return [distinct[score] for score in sorted(distinct, reverse=True)[:_FRONT]]


def _descend(pool: Pool, sketch: Sketch, starts: Knobs) -> list[Candidate]:
    steps, known = min(STEPS - 1, (pool.left - len(starts)) // STARTS), pool.scores[sketch]
    if steps < 1 or not _pairs(sketch):
        return []
    odds = 1 / np.arange(2, STARTS + 2) ** 2
    ranks = pool.rng.choice(STARTS, (steps, STARTS), p=odds / odds.sum())
    lines = _lines(sketch, steps * STARTS, pool.rng).reshape(steps, STARTS, 1, -1)
    moves = np.concatenate([lines, -lines], axis=2)
    avoid = np.array(sorted(known, key=known.__getitem__, reverse=True), np.int64)
    return pool.note(sketch, *pool.objective.descend(sketch, starts, moves, ranks, avoid))


def _pairs(sketch: Sketch) -> list[tuple[int, int]]:
    """The knobs between which a factor can pass. One past the last stands for a split's outermost loop."""
    groups = [group for group in domain_of(sketch).groups if group.extent > 1 or group.depths]
    return [pair for group in groups for pair in itertools.permutations((*group.columns, len(sketch.knobs)), 2)]


def _lines(sketch: Sketch, count: int, rng: np.random.Generator) -> np.ndarray:
    """Random lines along the lattice. Searching one at a time keeps the starts from all stepping over one cliff."""
    size, pairs = len(sketch.knobs), np.array(_pairs(sketch))
    moves, rows = np.zeros((count, size + 1)), np.arange(count)
    for share in (1, *_FURTHER_SPLITS):
        lengths = rng.choice([1, 1, 1, 1.6, 2, 2.8], count) * (rng.random(count) < share)
        growing, shrinking = pairs[rng.integers(len(pairs), size=count)].T
        moves[rows, growing] += lengths
        moves[rows, shrinking] -= lengths
    return moves[:, :size]
