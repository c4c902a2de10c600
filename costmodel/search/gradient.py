"""Gradient search: rounds of descent over the knobs, with the discrete choices searched in between."""

import numpy as np

from costmodel.schedule.sketch import Sketch
from costmodel.search.descent import STARTS
from costmodel.search.evolution import random_search
from costmodel.search.pool import Pool

P = dict(init=1 / 8, steps=8, active=3.0, near=4, rows=3)


def gradient_search(pool: Pool) -> None:
    """Each round starts from the best schedules so far, fewer of them as the budget runs out."""
    random_search(pool, P["init"])
    idle = 0
    while pool.left > 0 and idle < 4:
        before = pool.size
        elite = pool.best(max(round(STARTS * pool.left / pool.budget), 4))
        if not elite:
            break
        sketch = elite[min(int(pool.rng.geometric(0.5)) - 1, len(elite) - 1)].schedule.sketch
        _descend(pool, sketch, pool.carried([elite[n % len(elite)].schedule for n in range(STARTS)], sketch))
        best = [c.schedule for c in pool.best(P["rows"])]
        for _ in range(P["near"]):
            other = pool.space.mutate(best[0].sketch, pool.rng)
            pool.rate(other, pool.carried(best, other))
        idle = 0 if pool.size > before else idle + 1


def _descend(pool: Pool, sketch: Sketch, starts: np.ndarray) -> None:
    starts = starts[: max(pool.left, 0)]
    if not starts.size:
        return
    shape = (min(P["steps"], pool.left // len(starts)) - 1, *starts.shape)
    luck = (pool.rng.random(shape) < P["active"] / starts.shape[1]) * pool.rng.uniform(0.6, 2, shape)
    pool.note(sketch, *pool.objective.descend(sketch, starts, luck))
