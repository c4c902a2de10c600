"""Random moves among a sketch's valid knobs, in log-tile space."""

import itertools

import numpy as np
from jaxtyping import Bool

from costmodel.search.sketching.knobs import Domain, Knobs, Places

_LENGTHS = (1, 1, 1, 0.6, 1.6, 2, 2.8, 4, 6)
_FURTHER_SPLITS = (0.4, 0.1)
"""The chances that a move changes a second split, and a third."""
_CROSSOVER, _FROM_DONOR = 0.25, 0.4


def mutations(domain: Domain, count: int, rng: np.random.Generator) -> Places:
    """Moves that pass a factor from one level of a split to another, or change an unroll depth."""
    groups = [group for group in domain.groups if group.extent > 1 or group.depths]
    # One past the last knob stands for a split's outermost loop.
    pairs = np.array([pair for group in groups for pair in itertools.permutations((*group.columns, domain.size), 2)])
    moves, rows = np.zeros((count, domain.size + 1), np.float32), np.arange(count)
    for share in (1, *_FURTHER_SPLITS) if groups else ():
        lengths = rng.choice(_LENGTHS, count) * (rng.random(count) < share)
        growing, shrinking = pairs[rng.integers(len(pairs), size=count)].T
        moves[rows, growing] += lengths
        moves[rows, shrinking] -= lengths
    return moves[:, :-1]


def mutated(domain: Domain, knobs: Knobs, rng: np.random.Generator) -> Knobs:
    return domain.nearest(domain.places(knobs) + mutations(domain, len(knobs), rng))


def crossovers(domain: Domain, count: int, rng: np.random.Generator) -> Bool[np.ndarray, "count knobs"]:
    """Which knobs each child takes from a second parent: whole splits, and for most children none."""
    group = domain.lattice.slot % len(domain.lattice.start)
    return (rng.random((count, len(domain.groups))) < _FROM_DONOR)[:, group] & (rng.random((count, 1)) < _CROSSOVER)
