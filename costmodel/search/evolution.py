"""The searches that use scores alone: random sampling, and evolution in the manner of Ansor."""

import numpy as np

from costmodel.schedule.sketch import Schedule
from costmodel.search.pool import Pool
from costmodel.search.sketching.knobs import domain_of
from costmodel.search.sketching.sampling import Sampler

_BATCH, _POPULATION, _CHILDREN = 32, 64, 128
_ROUND = 1 << 17
_PATIENCE = 8
"""Rounds that find nothing new before a small space counts as exhausted."""


def random_search(pool: Pool) -> None:
    """Score distinct random schedules of all the sketches, family by family.

    Constraints and an NPU's memories are functions of a sketch, so with those it goes sketch by sketch.
    """
    if not pool.objective.unconstrained:
        return sample_sketches(pool)
    sampler, model = Sampler(pool.space, pool.rng), pool.objective.model
    while pool.left > 0 and (drawn := sampler.sample(wanted := min(pool.left, _ROUND))).size:
        pool.drawn.append((drawn, model.predict_families(drawn.families, pool.objective.hardware, many=True)))
        pool.spent += drawn.size
        if drawn.size < wanted:
            break


def sample_sketches(pool: Pool, share: float = 1.0) -> None:
    """Spend a share of what is left on random knobs: of the most usual sketches first, then of random ones."""
    end, idle = pool.spent + max(round(pool.left * share), 1), 0
    usual = pool.space.usual[::-1]
    size = int(np.clip((end - pool.spent) // len(usual), 1, _BATCH))
    while pool.spent < min(end, pool.budget) and idle < 4 * _PATIENCE:
        sketch, before = usual.pop() if usual else pool.space.build(rng=pool.rng), pool.spent
        pool.rate(sketch, pool.sample(sketch, min(size, end - pool.spent)))
        idle = 0 if pool.spent > before else idle + 1


def evolutionary_search(pool: Pool) -> None:
    """Sample, then breed."""
    sample_sketches(pool, 1 / 8)
    evolve(pool)


def evolve(pool: Pool) -> None:
    """Each generation mutates and crosses the best schedules so far; the better the rank, the more children."""
    rng, idle = pool.rng, 0
    while pool.left > 0 and idle < _PATIENCE:
        parents, before = [candidate.schedule for candidate in pool.best(_POPULATION)], pool.spent
        if not parents:
            return sample_sketches(pool)
        odds = 1 / np.arange(2, len(parents) + 2)
        picks = rng.choice(len(parents), (_CHILDREN, 2), p=odds / odds.sum())
        pool.add(_child(pool, parents[a], parents[b]) for a, b in picks)
        idle = 0 if pool.spent > before else idle + 1


def _child(pool: Pool, parent: Schedule, other: Schedule) -> Schedule:
    sketch, draw = parent.sketch, pool.rng.random()
    groups = domain_of(sketch).groups
    if draw < 0.1 or not groups:
        sketch = pool.space.mutate(sketch, pool.rng)
        return Schedule(sketch, tuple(pool.carried([parent], sketch)[0].tolist()))
    if draw < 0.25:
        knobs, donor = np.array(parent.knobs), pool.carried([other], sketch)[0]
        for group in groups:
            if pool.rng.random() < 0.5:
                knobs[list(group.columns)] = donor[list(group.columns)]
        return Schedule(sketch, tuple(knobs.tolist()))
    return mutated(parent, pool.rng)


def mutated(schedule: Schedule, rng: np.random.Generator) -> Schedule:
    """Move a factor from one level of a split to another, or draw a new unroll depth."""
    domain = domain_of(schedule.sketch)
    if not domain.groups:
        return schedule
    places, group = domain.places(np.array([schedule.knobs])), domain.groups[rng.integers(len(domain.groups))]
    if group.depths:
        places[0, group.columns] = rng.integers(len(group.depths))
    else:
        levels = np.append(places[0, group.columns], np.log2(group.extent) - places[0, group.columns].sum())
        donor = rng.choice(np.flatnonzero(levels >= min(0.5, levels.max())))
        moved = min(levels[donor], rng.choice([1, 1, 1, np.log2(3), 2, np.log2(7)]))
        levels[donor] -= moved
        levels[(donor + rng.integers(1, len(levels))) % len(levels)] += moved
        places[0, group.columns] = levels[:-1]
    return Schedule(schedule.sketch, tuple(domain.nearest(places)[0].tolist()))
