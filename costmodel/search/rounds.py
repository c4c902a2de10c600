"""A search in rounds. Each round is a few blocks that the device steps; Python only chooses the next round's.

The score has a peak for each good register tile, and no slope leads from one to another. So a round starts from the
best schedule of each register tile, and their number falls from round to round. Between rounds, the leading sketch's
attach points and annotations are changed one at a time, since no gradient speaks of those.
"""

import numpy as np

from costmodel.schedule.sketch import Sketch
from costmodel.search.moves import mutated
from costmodel.search.objective import Start
from costmodel.search.pool import Pool
from costmodel.search.sketching.knobs import domain_of
from costmodel.search.steps import ROWS, STEPS

_BLOCKS = 4
_FIRST_LEADERS, _LAST_LEADERS = 32, 3
"""For each block."""
_FIRST_RATE, _LATER_RATE = 1.0, 0.4
_CHANGES = 4
_EVALUATIONS_A_CHANGE = 384
"""A changed sketch has to be lowered, in Python, so the budget buys only so many."""


def hybrid_search(pool: Pool) -> None:
    """Descend from random starts, then breed the best."""
    _open(pool, 1 / 3, _FIRST_RATE)
    _refine(pool, None)


def gradient_search(pool: Pool) -> None:
    """Descend from random starts, then in shorter steps from mutations of the best."""
    _open(pool, 1 / 3, _FIRST_RATE)
    _refine(pool, _LATER_RATE)


def evolutionary_search(pool: Pool) -> None:
    """Sample, then breed the best."""
    _open(pool, 1 / 8, None)
    _refine(pool, None)


def sample_sketches(pool: Pool) -> None:
    """Spend the whole budget on random knobs, sketch by sketch."""
    _open(pool, 1, None)


def _open(pool: Pool, share: float, rate: float | None) -> None:
    """Spend a share of the budget on blocks of random starts: of the most usual sketches first, then of random ones."""
    steps = STEPS if rate else 1
    blocks, typical = max(round(share * pool.left / (ROWS * steps)), 1), pool.space.typical
    starts: list[Start] = []
    for attempt in range(2 * blocks + len(typical)):
        if len(starts) < blocks:
            fresh = attempt >= len(typical) and attempt < blocks * ROWS * steps // (4 * _EVALUATIONS_A_CHANGE)
            sketch = pool.space.build(rng=pool.rng) if fresh else typical[attempt % len(typical)]
            if pool.objective.admits(sketch) and len(knobs := pool.sample(sketch, ROWS)):
                starts.append(Start(sketch, knobs, steps, rate))
    pool.run(starts)


def _refine(pool: Pool, rate: float | None) -> None:
    """Rounds from the leaders: of descent at this `rate`, or else of evolution."""
    total, changes, stuck = max(pool.left, 1), max(pool.budget // _EVALUATIONS_A_CHANGE, 1), False
    while sketches := pool.sketches():
        progress, before = 1 - max(pool.left, 1) / total, pool.size
        if not stuck:
            blocks = int(np.clip(pool.left // (ROWS * STEPS), 1, _BLOCKS))
            pool.run(_from_leaders(pool, sketches, blocks, progress, rate))
        stuck = pool.size - before < ROWS  # a small space is exhausted, and only another sketch can gain
        if pool.left <= 0:
            return
        tried = _vary(pool, min(_CHANGES, changes))
        changes -= tried
        if stuck and not tried:
            return
        stuck &= pool.sketches()[0] is sketches[0]


def _from_leaders(pool: Pool, sketches: list[Sketch], blocks: int, progress: float, rate: float | None) -> list[Start]:
    """Blocks for the leading sketches, and later for the best alone. Those of one sketch share its leaders out."""
    sketches = sketches[: max(round(blocks * (1 - 1.5 * progress)), 1)]
    each = round(_FIRST_LEADERS * (_LAST_LEADERS / _FIRST_LEADERS) ** progress)
    starts = []
    for number, sketch in enumerate(sketches):
        ways = len(range(number, blocks, len(sketches)))
        leaders = pool.leading_knobs(sketch, each * ways)
        for own in (leaders[way::ways] for way in range(min(ways, len(leaders)))):
            odds = 1 / np.arange(3, len(own) + 3)
            owner = np.r_[: len(own), pool.rng.choice(len(own), ROWS - len(own), p=odds / odds.sum())]
            knobs = np.r_[own, mutated(domain_of(sketch), own[owner[len(own) :]], pool.rng)]
            starts.append(Start(sketch, knobs, STEPS, rate, owner))
    return starts


def _vary(pool: Pool, count: int) -> int:
    """Try the leaders' knobs in up to `count` sketches that differ from a leading one in one choice. Says how many."""
    others: dict[Sketch, None] = {}
    for sketch in pool.sketches()[:_BLOCKS]:
        changes = pool.space.changes(sketch)
        for number in pool.rng.permutation(len(changes)):
            if len(others) < count:
                other = pool.space.changed(sketch, changes[number])
                others |= {other: None} if other not in pool.trails and pool.objective.admits(other) else {}
    pool.run([Start(other, pool.leading_knobs(other, ROWS)) for other in others])
    return len(others)
