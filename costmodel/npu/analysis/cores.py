"""DMA granularity and the rules for sharing a band among cores. All tiles here are of level 1."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from costmodel.npu.analysis.analysis import KernelAnalysis
from costmodel.npu.analysis.axes import TileAxis
from costmodel.npu.analysis.constraints import refusals
from costmodel.npu.analysis.priority import tiling_order
from costmodel.npu.kernels.kernel import Key


@dataclass(frozen=True)
class CoreBounds:
    """The bounds that the cores set on one axis's tile, given the tiles of the others.

    `stored_bytes` go to main memory for each of its iterations. Below the tile `least`, cores cannot share the work;
    below `low`, a core has too little; above `high`, some cores are idle. `pending` blocks are still to be tiled.
    """

    stored_bytes: int
    least: int
    low: int
    high: int
    pending: int


def is_parallel(axis: TileAxis) -> bool:
    return axis.coincident and "REDUCE_AXIS" not in axis.marks


def stored_bytes(analysis: KernelAnalysis, axis: TileAxis, tiles: Mapping[Key, Any]) -> Any:
    """The fewest bytes that a store moves within one iteration of the axis. Tiles may be arrays."""
    least = None
    for statement in analysis.kernel.statements:
        written = [analysis.axes[key] for key in statement.axes(statement.write)]
        external = analysis.kernel.tensors[statement.write.tensor].external
        if not (external and axis in written and all(other.size for other in written)):
            continue
        later = written[written.index(axis) + 1 :]
        count, size = 1, later[0].bytes if later else axis.bytes
        for other in later:
            if {"REDUCE_AXIS", "ALIGN_TRANSPOSE"} & set(other.marks):
                count, size = 1, 1
            else:
                count, size = count * tiles.get(other.key, other.default_tile()), min(size, other.bytes)
        least = count * size if least is None else np.minimum(least, count * size)
    return axis.bytes if least is None else least


def least_shared_tile(analysis: KernelAnalysis, axis: TileAxis, tiles: Mapping[Key, Any]) -> Any:
    """The least tile whose stores fill a block, so that cores do not overwrite each other's results."""
    return np.maximum(analysis.chip.hardware.block_bytes // stored_bytes(analysis, axis, tiles), 1)


def core_bounds(analysis: KernelAnalysis, axis: TileAxis, tiles: Mapping[Key, int]) -> CoreBounds:
    """The bounds of a constant axis. `tiles` holds those given so far."""
    band, cores = [other for other in analysis.bands[axis.band] if other.size], analysis.chip.cores
    others = [other for other in band if other is not axis]
    order, free, used = tiling_order(band), cores, 1
    for earlier in order[: order.index(axis)]:
        if "REDUCE_AXIS" not in earlier.marks:
            tile = tiles.get(earlier.key, earlier.levels[1].min)
            blocks = max(earlier.size // tile, 1) if isinstance(tile, int) else 1
            if 2 * blocks > free:
                free = -(-blocks // -(-blocks // free))
                break
            used *= blocks
            free = max(cores // used, 1)
    work = math.prod(tiles.get(other.key, 1) for other in others)
    return CoreBounds(
        stored_bytes=int(stored_bytes(analysis, axis, tiles)),
        least=int(least_shared_tile(analysis, axis, tiles)),
        low=max(analysis.chip.hardware.least_core_elements // work, 1),
        high=max(axis.size // free, 1),
        pending=math.prod(other.size for other in others if other.key not in tiles),
    )


def adjust(analysis: KernelAnalysis, axis: TileAxis, tile: int, tiles: Mapping[Key, int]) -> int:
    """A tile near `tile` that fills the cores better, or `tile` itself. Only static vector kernels are adjusted."""
    if analysis.kernel.kind != "vector" or analysis.kernel.dynamic or not is_parallel(axis):
        return tile
    bounds = core_bounds(analysis, axis, tiles)
    low, high = bounds.low, bounds.high
    if tile < bounds.least or tile <= low or low >= analysis.chip.cores * high:
        return tile
    if tile < high:
        floor = math.isqrt(high)
        counts = range(-(-high // tile), floor + 1)  # of the divisors of `high` above its root, the largest first
        proposed = next((high // count for count in counts if high % count == 0), min(tile, floor))
    else:
        proposed = high if high >= low or bounds.pending >= low // high else low
    leaves_a_tail = axis.size % tile == 0 and axis.size % proposed
    too_small = tile // proposed >= 2 and max(tile, low) - proposed > bounds.pending
    return tile if leaves_a_tail or too_small or refusals(axis, 1, proposed, adjusting=True) else proposed
