"""The estimate by which tilings are ranked: the bytes that the busiest core moves.

    cost = sum over copies of weight * (bytes * repeats * rounding + TRANSFER_BYTES * transfers) / cores in use

An operand is fetched again for each tile of the statement's axes that do not index it (`repeats`); a result stays on
the chip until it is complete. `rounding` pads each row that crosses to or from main memory to whole blocks. Copies to
or from the cube's memories count level-0 tiles. It is a ranking, not a time: its two constants are not measured.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from costmodel.npu.analysis.analysis import KernelAnalysis
from costmodel.npu.analysis.cores import is_parallel, least_shared_tile
from costmodel.npu.chip import level_of

TRANSFER_BYTES = 512
"""Starting a transfer costs as much as moving this many bytes."""
ON_CHIP_WEIGHT = 1 / 8
"""The cost of a byte moved within the chip, against one to or from main memory."""


class _Copy(NamedTuple):
    level: int
    main: bool
    bytes: float
    element_bytes: int
    own: tuple[int, ...]
    repeated: tuple[int, ...]
    row: int | None


class Estimate:
    """The estimated cost of one band's tilings.

    Level-1 tiles come as `[tiling, axis]`, and counts of tiles as one array an axis.
    """

    def __init__(self, analysis: KernelAnalysis, band: int) -> None:
        self.analysis, self.axes = analysis, analysis.bands[band]
        self.extents = np.array([axis.size or 1 for axis in self.axes])
        place = {axis.key: n for n, axis in enumerate(self.axes)}
        self._copies = []
        for step in analysis.timetable.steps:
            statement, access = step.statement, step.access
            if access is None or statement.band != band:
                continue
            scopes, tensor = (step.reads[0].scope, step.writes.scope), analysis.kernel.tensors[access.tensor]
            own = sorted({place[key] for key in statement.axes(access)})
            others = {place[key] for key in statement.keys(statement.loops)} - set(own)
            known = [size for size in tensor.shape if isinstance(size, int)]
            elements = math.prod(known if len(known) == len(tensor.shape) else self.extents[own].tolist())
            row = place[statement.loops[access.last].key] if access.last else None
            self._copies.append(
                _Copy(
                    level=min(map(level_of, scopes)),
                    main="GM" in scopes,
                    bytes=float(elements * tensor.bytes),
                    element_bytes=tensor.bytes,
                    own=tuple(own),
                    repeated=() if access.tensor == statement.write.tensor else tuple(sorted(others)),
                    row=row if row is not None and self.axes[row].size else None,
                )
            )

    def cost(self, tiles: np.ndarray) -> np.ndarray:
        """The cost of each of the tilings `[tiling, axis, 2]`."""
        outer, inner = tiles[..., 0], tiles[..., 1]
        counts = [self.inner_count(n, outer[:, n], inner[:, n]) for n in range(len(self.axes))]
        return (self.outer_bytes(outer) + self.inner_bytes(counts)) / self.cores_used(outer)

    def counts(self, tiles: np.ndarray) -> list[np.ndarray]:
        """How many tiles cover each axis."""
        return list(np.ceil(self.extents / tiles).T)

    def inner_count(self, axis: int, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """How many level-0 tiles cover an axis, when each level-1 tile is cut on its own."""
        full, tail = np.divmod(self.extents[axis], outer)
        return full * np.ceil(outer / inner) + np.ceil(tail / inner)

    def outer_bytes(self, tiles: np.ndarray) -> np.ndarray:
        """The weighted bytes of all copies of level-1 tiles."""
        counts, block = self.counts(tiles), self.analysis.chip.hardware.block_bytes
        total = np.zeros(len(tiles))
        for copy in (copy for copy in self._copies if copy.level == 1):
            rounding = 1.0
            if copy.main and copy.row is not None:
                row = np.minimum(tiles[:, copy.row], self.extents[copy.row]) * copy.element_bytes
                rounding = np.ceil(row / block) * block / row
            total += _moved(copy, counts, rounding)
        return total

    def inner_bytes(self, counts: Sequence[np.ndarray]) -> Any:
        """The weighted bytes of all copies of level-0 tiles. It never falls as a count rises."""
        return sum((_moved(copy, counts, 1.0) for copy in self._copies if copy.level == 0), 0 * counts[0])

    def cores_used(self, tiles: np.ndarray) -> np.ndarray:
        """All the work, over that of the busiest core. Tiles of parallel axes are dealt out to the cores in rounds."""
        tiles = np.minimum(tiles, self.extents).astype(float)
        by_key = {axis.key: tiles[:, n] for n, axis in enumerate(self.axes)}
        blocks, work = np.ones(len(tiles)), np.ones(len(tiles))
        for axis in (axis for axis in self.axes if axis.size and is_parallel(axis)):
            tile = by_key[axis.key]
            share = np.where(tile >= least_shared_tile(self.analysis, axis, by_key), axis.size / tile, 1)
            blocks, work = blocks * np.ceil(share), work * share
        return np.maximum(work / np.ceil(blocks / self.analysis.chip.cores), 1)


def _moved(copy: _Copy, counts: Sequence[np.ndarray], rounding: Any) -> Any:
    repeats, pieces = (math.prod(counts[n] for n in axes) for axes in (copy.repeated, copy.own))
    return (1 if copy.main else ON_CHIP_WEIGHT) * repeats * (copy.bytes * rounding + TRANSFER_BYTES * pieces)
