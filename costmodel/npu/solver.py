"""The best allowed tilings of a band that fit its memories.

Whether level 1 fits depends on level-1 tiles alone, and likewise for level 0, so each level is enumerated and filtered
once. Level-1 tilings are then paired with level-0 tilings in the order of a lower bound on their cost, until the bound
passes the best found. A level with too many tilings is thinned first, and the winners are then varied one axis at a
time over all its tiles.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.npu import memory
from costmodel.npu.analysis.analysis import KernelAnalysis
from costmodel.npu.analysis.axes import TileAxis
from costmodel.npu.analysis.constraints import allowed_tiles, allows
from costmodel.npu.analysis.priority import tiling_order
from costmodel.npu.estimate import Estimate

MOST_TILINGS = 1 << 17
"""Of one level, that are enumerated."""
MOST_PAIRS = 1 << 24
"""Of level-1 and level-0 tilings that fit, that are costed."""
_SWEEP, _ROUNDS, _PAIRS_AT_ONCE = 2048, 3, 1 << 16


@dataclass(frozen=True)
class Solution:
    """The best tilings of one band.

    `tiles` `[rank, axis, 2]` and their `costs`, best first; each level-1 tiling comes once, with its best level 0.

    `exhaustive` says that no allowed tiling was passed over. If there is none that fits, `smallest` `[axis, 2]` is
    one with the least tiles, or None when some axis allows no tile at all.
    """

    tiles: np.ndarray
    costs: np.ndarray
    exhaustive: bool
    smallest: np.ndarray | None


def solve(
    analysis: KernelAnalysis, band: int, table: memory.Table, count: int = 5, most: int = MOST_TILINGS
) -> Solution:
    """Find a band's cheapest tilings that fit.

    Of equal costs, the one wins whose axes late in the tiling order have the larger tiles.
    """
    return _Solver(analysis, band, table, count).run(most)


def tile_options(axis: TileAxis, two_levels: bool) -> tuple[np.ndarray, np.ndarray]:
    """The allowed level-1 tiles, and the level-0 tiles that some of them allow. A symbolic axis has the stand-in 1."""
    if not axis.size:
        return np.ones(1, int), np.ones(1, int)
    outer = allowed_tiles(axis)
    if not (two_levels and len(outer)):
        return outer, outer
    waivable = axis.forbid_isolate or axis.levels[0].mod > 1
    bounds = _thinned(outer, axis, _SWEEP, 1) if waivable else outer[-1:]
    return outer, np.unique(np.concatenate([allowed_tiles(axis, 0, int(bound)) for bound in bounds]))


class _Solver:
    def __init__(self, analysis: KernelAnalysis, band: int, table: memory.Table, count: int) -> None:
        self.axes, self.chip, self.table, self.count = analysis.bands[band], analysis.chip, table, count
        self.estimate, self.two_levels = Estimate(analysis, band), analysis.two_levels(band)
        self.order = [self.axes.index(axis) for axis in tiling_order(self.axes)]
        self.tiles, self.costs = np.zeros((0, len(self.axes), 2), int), np.zeros(0)
        self.exhaustive = True

    def run(self, most: int) -> Solution:
        outers, inners = zip(*(tile_options(axis, self.two_levels) for axis in self.axes))
        if not all(map(len, outers + inners)):
            return Solution(self.tiles, self.costs, True, None)
        inner = self._fitting(self._grid(inners, most), 0) if self.two_levels else None
        self._rank(self._fitting(self._grid(outers, most), 1), inner)
        for _ in range(0 if self.exhaustive or not len(self.costs) else _ROUNDS):
            best = self.costs[0]
            if inner is not None:
                inner = np.unique(np.r_[inner, self._fitting(self._varied(inners, self.tiles[:1, :, 1]), 0)], axis=0)
            self._rank(self._fitting(self._varied(outers, self.tiles[:3, :, 0]), 1), inner)
            if self.costs[0] >= best:
                break
        smallest = np.array([[outer[0], own[0]] for outer, own in zip(outers, inners)])
        return Solution(self.tiles, self.costs, self.exhaustive, smallest)

    def _grid(self, options: Sequence[np.ndarray], most: int) -> np.ndarray:
        """Every combination, once the longest lists are cut to one length that leaves at most `most`."""
        low, high = 1, max(map(len, options))
        while low < high:
            middle = (low + high + 1) // 2
            small = math.prod(min(len(tiles), middle) for tiles in options) <= most
            low, high = (middle, high) if small else (low, middle - 1)
        self.exhaustive &= all(len(tiles) <= low for tiles in options)
        kept = [_thinned(tiles, axis, low, self.chip.block(axis.bytes)) for tiles, axis in zip(options, self.axes)]
        rows = np.zeros((1, 0), int)
        for tiles in kept:
            rows = np.c_[np.repeat(rows, len(tiles), axis=0), np.tile(tiles, len(rows))]
        return rows

    def _varied(self, options: Sequence[np.ndarray], centres: np.ndarray) -> np.ndarray:
        found = [centres]
        for n, (tiles, axis) in enumerate(zip(options, self.axes)):
            tiles = _thinned(tiles, axis, _SWEEP, self.chip.block(axis.bytes))
            found.append(np.repeat(centres, len(tiles), axis=0))
            found[-1][:, n] = np.tile(tiles, len(centres))
        return np.unique(np.concatenate(found), axis=0)

    def _fitting(self, rows: np.ndarray, level: int) -> np.ndarray:
        needed = memory.usage(self.table, np.stack([rows, rows], axis=-1)).needed
        budgets = [self.chip.budget(scope) if at == level else np.inf for at, scope in self.table.tested]
        return rows[(needed <= np.array(budgets)).all(axis=1)]

    def _preferred(self, rows: np.ndarray) -> np.ndarray:
        return np.lexsort(-rows[:, self.order].T)

    def _keep(self, tiles: np.ndarray, costs: np.ndarray) -> None:
        tiles, costs = np.r_[self.tiles, tiles], np.r_[self.costs, costs]
        mantissas, exponents = np.frexp(costs)
        ranked = self._preferred(tiles[..., 0])
        ranked = ranked[np.argsort(np.ldexp(mantissas.round(12), exponents)[ranked], kind="stable")]
        ranked = ranked[np.isfinite(costs[ranked])][: 2 * self.count]  # a level-1 tiling is here at most twice
        ranked = ranked[np.sort(np.unique(tiles[ranked, :, 0], axis=0, return_index=True)[1])][: self.count]
        self.tiles, self.costs = tiles[ranked], costs[ranked]

    def _rank(self, outer: np.ndarray, inner: np.ndarray | None) -> None:
        estimate = self.estimate
        if not len(outer) or (inner is not None and not len(inner)):
            return
        moved, cores = estimate.outer_bytes(outer), estimate.cores_used(outer)
        if inner is None:
            self._keep(np.stack([outer, outer], axis=-1), moved / cores)
            return
        inner = inner[self._preferred(inner)]
        least = estimate.inner_bytes(estimate.counts(inner)).min()
        bounds = (moved + np.maximum(estimate.inner_bytes(estimate.counts(outer)), least)) / cores
        queue, rows = np.argsort(bounds, kind="stable"), max(_PAIRS_AT_ONCE // len(inner), 1)
        distinct = [np.unique(column, return_inverse=True) for column in inner.T]
        for start in range(0, len(queue), rows):
            if len(self.costs) == self.count and bounds[queue[start]] > self.costs[-1] * (1 + 1e-9):
                return
            if start * len(inner) >= MOST_PAIRS and len(self.costs):
                self.exhaustive = False
                return
            chosen = queue[start : start + rows]
            counts, allowed = [], np.ones((len(chosen), len(inner)), bool)
            for n, (axis, (tiles, places)) in enumerate(zip(self.axes, distinct)):
                around, places = outer[chosen, n][:, None], places if len(tiles) > 1 else places[:1]
                counts.append(estimate.inner_count(n, around, tiles[None])[:, places])
                if axis.size:
                    allowed &= allows(axis, 0, tiles[None], around)[:, places]
            extra = np.where(allowed, estimate.inner_bytes(counts), np.inf)
            costs = (moved[chosen] + extra.min(axis=1)) / cores[chosen]
            self._keep(np.stack([outer[chosen], inner[extra.argmin(axis=1)]], axis=-1), costs)


def _thinned(tiles: np.ndarray, axis: TileAxis, count: int, block: int) -> np.ndarray:
    """At most `count` of the tiles: the two ends, divisors, the least tile for each number of tiles, then any."""
    if len(tiles) <= count:
        return tiles

    def least_for_each_count(some: np.ndarray) -> np.ndarray:
        return np.sort(some[np.unique(-(-axis.size // some), return_index=True)[1]])

    aligned, kept = least_for_each_count(tiles[tiles % block == 0]), tiles[:1]
    for group in (tiles[-1:], tiles[axis.size % tiles == 0], aligned, least_for_each_count(tiles), tiles):
        group, room = np.setdiff1d(group, kept), count - len(kept)
        if len(group) > room:
            places = np.searchsorted(group, np.geomspace(group[0], group[-1], room + 2)[1:-1])
            group = group[np.minimum(places, len(group) - 1)]
        kept = np.union1d(kept, group)
    return kept
