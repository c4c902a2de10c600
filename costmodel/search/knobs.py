"""The values that a sketch's knobs may take: drawing them, and rounding to them, in batches."""

from functools import lru_cache

import numpy as np
from jaxtyping import Bool, Float, Int

from costmodel.errors import CostModelError
from costmodel.schedule.integers.scalar import limits
from costmodel.schedule.integers.tape import Symbol
from costmodel.schedule.sketch import Sketch, Structure
from costmodel.schedule.stage import Division
from costmodel.schedule.steps import THREADS, Kind
from costmodel.search.lattice import Group, Lattice, lattice_of
from costmodel.search.usage import Usage

MAX_INNERMOST = 64
UNROLL_DEPTHS = (0, 16, 64, 512)

Knobs = Int[np.ndarray, "count knobs"]
Places = Float[np.ndarray, "count knobs"]


class NoValidScheduleError(CostModelError):
    """Every candidate breaks a limit; the message names it."""


class Domain:
    """The valid knobs of one sketch."""

    def __init__(self, sketch: Sketch) -> None:
        self.size, self.depths = len(sketch.knobs), UNROLL_DEPTHS + (1024,) * sketch.target.gpu
        self.unrolls = [n for n, knob in enumerate(sketch.knobs) if knob.kind == "unroll"]
        self.groups = (*_splits(sketch), *(Group((n,), depths=self.depths) for n in self.unrolls))
        self.lattice = _lattice(self.groups, self.size)
        self.usage = Usage(sketch)

    def draw(self, count: int, rng: np.random.Generator) -> Knobs:
        """Uniform over each split's factorisations, whatever the hardware's limits."""
        return self.lattice.draw(count, rng).astype(np.int64)

    def places(self, knobs: Knobs) -> Places:
        places = np.log2(np.maximum(knobs, 1.0))
        places[:, self.unrolls] = np.interp(knobs[:, self.unrolls], self.depths, range(len(self.depths)))
        return places

    def nearest(self, places: Places) -> Knobs:
        return (self.lattice.nearest(places)[0] if self.size else places).astype(np.int64)

    def fits(self, knobs: Knobs) -> Bool[np.ndarray, " count"]:
        """Which rows keep within the target's limits."""
        return self.usage.broken(knobs).sum(1) == 0


def domain_of(sketch: Sketch) -> Domain:
    return _domain(sketch.structure)


@lru_cache(maxsize=1024)
def _domain(structure: Structure) -> Domain:
    return Domain(Sketch(*structure))


@lru_cache(maxsize=256)
def _lattice(groups: tuple[Group, ...], knobs: int) -> Lattice:
    return lattice_of(groups, knobs)


def _splits(sketch: Sketch) -> list[Group]:
    state, target = sketch.state, sketch.target
    column = {symbol: n for n, symbol in enumerate(sketch.tape.knobs)}
    relations = [relation for stage in state.stages for relation in stage.relations]
    relations += [relation for stage in state.stages for each in stage.factorings for relation in each.relations]
    groups = []
    for source in state.lengths.values():
        opened = [length for length in source if isinstance(length, Symbol)]
        if not opened:
            continue
        split = next((r for r in relations if isinstance(r, Division) and opened[0] in r.lengths), None)
        extent = (split and split.whole.size) or MAX_INNERMOST
        for length in source:
            extent = -(-extent // limits(length)[0])
        caps, exact = [extent] * len(opened), True
        kind = split.parts[-1].kind if split else Kind.SERIAL
        if target.gpu and kind == Kind.VECTORIZE and len(source) == 1:
            extent = caps[0] = max(target.limits.vector_bytes // 4, 1)
        elif kind in THREADS:
            caps[0], exact = max(target.limits.threads, 1), False
        elif source[-1] is opened[-1] and not (split and split.from_outside):
            caps[0] = MAX_INNERMOST
        groups.append(Group(tuple(column[length] for length in reversed(opened)), tuple(caps), extent, exact))
    return groups


def sample(sketch: Sketch, count: int, seed: int | np.random.Generator = 0) -> Knobs:
    """`count` random rows of valid knobs: tiles divide their loops where they can, and the target's limits hold."""
    domain, rng = domain_of(sketch), np.random.default_rng(seed)
    knobs = domain.draw(count, rng)
    found = knobs[domain.fits(knobs)]
    for attempt in range(12):
        if len(found) >= count:
            break
        knobs = domain.draw(max(4 * count, 256), rng)
        if attempt > 1:  # valid rows are rare, so lean towards small tiles
            knobs = domain.nearest(domain.places(knobs) * (1 - (attempt - 1) / 10))
        found = np.concatenate([found, knobs[domain.fits(knobs)]])
    if count and not len(found):
        raise NoValidScheduleError(f"{sketch.graph.key[:200]}: {domain.usage.explain(knobs)}")
    return found[np.arange(count) % max(len(found), 1)]
