"""The values that a sketch's knobs may take: drawing them, and rounding real numbers to them, in batches.

A split's lengths are chosen from the innermost out, each from the divisors of what the earlier ones left. Where that
rest has a prime factor above 7, lengths that do not divide it are allowed too, and the last tile is partial.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from costmodel.errors import CostModelError
from costmodel.schedule.scalar import Symbol, limits
from costmodel.schedule.sketch import Sketch
from costmodel.schedule.stage import Division
from costmodel.schedule.steps import THREADS, Kind
from costmodel.search.usage import Usage

MAX_INNERMOST = 64
_UNROLL_DEPTHS = (0, 16, 64, 512)
_ROUND_SIZES = tuple(base << shift for base in (2, 3) for shift in range(10))

Knobs = Int[np.ndarray, "count knobs"]


class NoValidScheduleError(CostModelError):
    """Every candidate breaks a limit; the message names it."""


class Group(NamedTuple):
    """The knobs of one split, innermost first. They share `extent`, and each is at most its entry in `caps`.

    Unless `exact`, any round size is allowed: the extent is only a bound, or partial tiles cost nothing.
    """

    columns: tuple[int, ...]
    caps: tuple[int, ...]
    extent: int
    exact: bool


class Domain:
    """The valid knobs of one sketch."""

    def __init__(self, sketch: Sketch) -> None:
        self.sketch, self.size = sketch, len(sketch.knobs)
        self.groups = _groups(sketch)
        self.unrolls = [n for n, knob in enumerate(sketch.knobs) if knob.kind == "unroll"]
        self.depths = np.array([*_UNROLL_DEPTHS, 1024] if sketch.target.gpu else _UNROLL_DEPTHS)
        self.usage = Usage(sketch)

    def draw(self, count: int, rng: np.random.Generator) -> Knobs:
        """Uniform over each split's factorisations, whatever the hardware's limits."""

        def weigh(group: Group, level: int, rest: int, options: np.ndarray, rows: np.ndarray) -> np.ndarray:
            ways = [_ways(-(-rest // int(n)), group.caps[level + 1 :], group.exact) for n in options]
            return np.log(np.array(ways, float)) + rng.gumbel(size=(len(rows), len(options)))

        knobs = self._fill(count, weigh)
        knobs[:, self.unrolls] = rng.choice(self.depths, (count, len(self.unrolls)))
        return knobs

    def nearest(self, real: Float[np.ndarray, "count knobs"]) -> Knobs:
        """Round to factorisations. Each level makes up for the rounding inside it, so tiles keep their sizes."""
        logs = np.log2(np.maximum(real, 1.0))

        def weigh(group: Group, level: int, rest: int, options: np.ndarray, rows: np.ndarray) -> np.ndarray:
            wanted = logs[np.ix_(rows, group.columns[: level + 1])].sum(1) - np.log2(group.extent / rest)
            return -np.abs(wanted[:, None] - np.log2(options))

        knobs = self._fill(len(real), weigh)
        distance = np.abs(logs[:, self.unrolls, None] - np.log2(np.maximum(self.depths, 1)))
        knobs[:, self.unrolls] = self.depths[distance.argmin(-1)]
        return knobs

    def fits(self, knobs: Knobs) -> Bool[np.ndarray, "count"]:
        """Which rows keep within the target's limits."""
        return ~self.usage.broken(knobs).any(1)

    def _fill(self, count: int, weigh: Callable[..., np.ndarray]) -> Knobs:
        knobs = np.ones((count, self.size), np.int64)
        for group in self.groups:
            rests = np.full(count, group.extent)
            for level, (column, cap) in enumerate(zip(group.columns, group.caps)):
                for rest in np.unique(rests).tolist():
                    rows, options = np.flatnonzero(rests == rest), lengths(rest, cap, group.exact)
                    knobs[rows, column] = options[weigh(group, level, rest, options, rows).argmax(1)]
                rests = -(-rests // knobs[:, column])
        return knobs


def domain_of(sketch: Sketch) -> Domain:
    return _domain(sketch, len(sketch.state.steps))


@lru_cache(maxsize=1024)
def _domain(sketch: Sketch, steps: int) -> Domain:
    return Domain(sketch)


@lru_cache(maxsize=65536)
def lengths(extent: int, cap: int, exact: bool = True) -> np.ndarray:
    """The lengths, up to `cap`, by which a loop may be split.

    >>> lengths(12, 64).tolist(), lengths(13, 64).tolist()
    ([1, 2, 3, 4, 6, 12], [1, 2, 3, 4, 6, 7, 8, 12, 13])
    """
    small = np.arange(1, int(extent**0.5) + 2)
    small = small[extent % small == 0]
    found = {*small.tolist(), *(extent // small).tolist()}
    rough = extent
    for prime in (2, 3, 5, 7):
        while rough % prime == 0:
            rough //= prime
    if rough > 1 or not exact:
        found |= {*_ROUND_SIZES, -(-extent // 2), -(-extent // 4)}
    return np.array(sorted(n for n in found if n <= min(extent, cap)))


@lru_cache(maxsize=65536)
def _ways(extent: int, caps: tuple[int, ...], exact: bool) -> int:
    return sum(_ways(-(-extent // n), caps[1:], exact) for n in lengths(extent, caps[0], exact).tolist()) if caps else 1


def _groups(sketch: Sketch) -> list[Group]:
    state, target = sketch.state, sketch.target
    column = {symbol: n for n, symbol in enumerate(state.tape.knobs)}
    relations = [r for stage in state.stages for owner in (stage, *stage.factorings) for r in owner.relations]
    groups = []
    for source in state.lengths.values():
        opened = [length for length in source if isinstance(length, Symbol)]
        if not opened:
            continue
        split = next((r for r in relations if isinstance(r, Division) and r.lengths is source), None)
        extent = (split and split.whole.size) or 0
        for length in source:
            extent = -(-extent // limits(length)[0])
        caps, exact = [extent or MAX_INNERMOST] * len(opened), True
        kind = split.parts[-1].kind if split else Kind.SERIAL
        if target.gpu and kind == Kind.VECTORIZE:
            extent = caps[0] = max(target.limits.vector_bytes // 4, 1)
        elif kind in THREADS:
            caps[0], exact = target.limits.threads, False
        elif split and source[-1] is opened[-1]:
            caps[0] = MAX_INNERMOST
        groups.append(Group(tuple(column[n] for n in reversed(opened)), tuple(caps), extent or MAX_INNERMOST, exact))
    return groups


def sample(sketch: Sketch, count: int, seed: int | np.random.Generator = 0) -> Knobs:
    """`count` random rows of valid knobs: tiles divide their loops where they can, and the target's limits hold."""
    domain, rng = domain_of(sketch), np.random.default_rng(seed)
    knobs = domain.draw(count, rng)
    if not domain.usage.names:
        return knobs
    found = knobs[domain.fits(knobs)]
    for attempt in range(12):
        if len(found) >= count:
            break
        knobs = domain.draw(max(4 * count, 256), rng)
        if attempt > 1:  # valid rows are rare, so lean towards small tiles
            knobs = domain.nearest(knobs ** (1 - (attempt - 1) / 10))
        found = np.concatenate([found, knobs[domain.fits(knobs)]])
    if count and not len(found):
        raise NoValidScheduleError(f"{sketch.graph.key[:200]}: {domain.usage.explain(knobs)}")
    return np.resize(found, (count, domain.size))
