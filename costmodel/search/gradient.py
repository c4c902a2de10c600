"""Gradient search: rounds of descent over the knobs, with the discrete choices searched in between.

The score has a peak for each good register tile, and no slope leads from one to another. So each start is the best
schedule of its own register tile, and their number falls from round to round.
"""

import itertools

import numpy as np

from costmodel.schedule.sketch import Sketch
from costmodel.search.descent import MOVES, STARTS, STEPS, Steps
from costmodel.search.evolution import sample_sketches
from costmodel.search.pool import Pool
from costmodel.search.sketching.knobs import Knobs, domain_of

_FIRST_STARTS, _LAST_STARTS, _FRESH, _PATIENCE = 28, 1, 16, 8
_EVALUATIONS_A_START = 27
"""A small budget gets fewer starts, or none of them would climb far."""
_VARIED, _CHANGES = 3, 24
_LENGTHS = (1, 1, 1, 1.6, 2, 2.8, 4, 6)
_FURTHER_SPLITS = (0.4, 0.1)
"""The chances that a move changes a second split, and a third."""
_LAST_DAMPING = 1.2


def gradient_search(pool: Pool) -> None:
    """Climb from the best of a random sample. A round that finds little that is new is followed by a fresh sample."""
    sample_sketches(pool, 3 / 32)
    idle, stuck, most = 0, False, min(_FIRST_STARTS, max(pool.budget // _EVALUATIONS_A_START, _LAST_STARTS))
    while pool.left > 0 and idle < _PATIENCE:
        before, progress = pool.size, pool.spent / pool.budget
        leaders = pool.leaders(round(most * (_LAST_STARTS / most) ** progress))
        if leaders and not stuck:
            sketch = leaders[0].schedule.sketch
            starts = pool.carried([each.schedule for each in leaders], sketch)
        else:
            sketch = pool.space.build(rng=pool.rng)
            starts = pool.sample(sketch, _FRESH)
        _descend(pool, sketch, np.unique(starts, axis=0), _LAST_DAMPING * progress)
        _vary(pool)
        idle, stuck = 0 if pool.size > before else idle + 1, not stuck and pool.size - before < STARTS


def _vary(pool: Pool) -> None:
    """Try the leaders' knobs with each discrete choice changed in turn, and keep any change that gains."""
    end = min(pool.spent + _CHANGES, pool.budget)
    for leader in pool.leaders(_VARIED):
        changes = pool.space.changes(leader.schedule.sketch)
        for n in pool.rng.permutation(len(changes)):
            if pool.spent >= end:
                return
            other = pool.space.changed(leader.schedule.sketch, changes[n])
            leader = max([leader, *pool.rate(other, pool.carried([leader.schedule], other))], key=lambda c: c.score)


def _descend(pool: Pool, sketch: Sketch, starts: Knobs, damping: float) -> None:
    if len(starts) >= pool.left or not (len(starts) and _pairs(sketch) and pool.objective.admits(sketch)):
        pool.rate(sketch, starts)
        return
    shape, known = (min(STEPS - 1, -(-(pool.left - len(starts)) // STARTS)), STARTS), pool.scores.get(sketch, {})
    odds = 1 / np.arange(3, len(starts) + 3)
    steps = Steps(
        ranks=pool.rng.choice(len(starts), shape, p=odds / odds.sum()),
        moves=_lines(sketch, shape[0] * STARTS * MOVES, pool.rng).reshape(*shape, MOVES, -1),
        noise=pool.rng.normal(size=(*shape, MOVES)),
        damping=damping,
    )
    avoid = np.array(sorted(known, key=known.__getitem__, reverse=True), np.int64).reshape(-1, starts.shape[1])
    knobs, scores = pool.objective.descend(sketch, starts, steps, avoid)
    pool.note(sketch, knobs[: pool.left], scores[: pool.left])  # the last step's other rows are only padding


def _pairs(sketch: Sketch) -> list[tuple[int, int]]:
    """The knobs between which a factor can pass. One past the last stands for a split's outermost loop."""
    groups = [group for group in domain_of(sketch).groups if group.extent > 1 or group.depths]
    return [pair for group in groups for pair in itertools.permutations((*group.columns, len(sketch.knobs)), 2)]


def _lines(sketch: Sketch, count: int, rng: np.random.Generator) -> np.ndarray:
    """Random lines along the lattice. Offering each start a few keeps them from all stepping over one cliff."""
    size, pairs = len(sketch.knobs), np.array(_pairs(sketch))
    moves, rows = np.zeros((count, size + 1)), np.arange(count)
    for share in (1, *_FURTHER_SPLITS):
        lengths = rng.choice(_LENGTHS, count) * (rng.random(count) < share)
        growing, shrinking = pairs[rng.integers(len(pairs), size=count)].T
        moves[rows, growing] += lengths
        moves[rows, shrinking] -= lengths
    return moves[:, :size]
