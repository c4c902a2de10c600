"""The on-chip memory that a sketch needs, as a differentiable function of its knobs.

The knobs give the tiles, as `splits` describes, and the tiles give the peaks and margins of the chip's memories.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from costmodel.hardware.description import Hardware
from costmodel.npu import memory
from costmodel.npu.analysis.analysis import KernelAnalysis
from costmodel.npu.chip import FEATURE_NAMES, Chip
from costmodel.npu.kernels.fusion import OperationLoop, all_axes
from costmodel.npu.kernels.graphs import GraphReader
from costmodel.npu.kernels.kernel import AxisKey
from costmodel.npu.memory_table import MemoryTable, build_memory_table
from costmodel.npu.splits import TileFormula, TileFormulas, splits_by_operation
from costmodel.schedule.arith.tape import Symbol
from costmodel.schedule.sketch import Sketch

_NO_KNOB = -1
"""It indexes the 1 that is appended to the knobs."""
_LEAST_KNOB_SLOTS = 4
"""Products are padded to this many knobs, so that most sketches share one compiled function."""
_BELOW_ONE = 1 - 2**-22
"""A factor that keeps a whole quotient from being rounded up for an error in float32."""


class _BandTiles(NamedTuple):
    """A band's memory table, and its tiles as quotients of `constants * product(knobs[knob_numbers])`.

    The first dimension holds the numerator and then the denominator.
    """

    table: MemoryTable
    constants: Float[np.ndarray, "2 axis 2"]
    knob_numbers: Int[np.ndarray, "2 axis 2 slot"]

    def tiles(self, knobs_and_one: Array) -> Float[Array, "*batch axis 2"]:
        products = knobs_and_one[..., self.knob_numbers].prod(axis=-1)
        products = products * jnp.broadcast_to(self.constants, products.shape).astype(products.dtype)
        numerator, denominator = products[..., 0, :, :], products[..., 1, :, :]
        quotient = numerator / denominator
        rounded_up = quotient + jax.lax.stop_gradient(jnp.ceil(quotient * _BELOW_ONE) - quotient)
        return jnp.where(denominator == 1, numerator, rounded_up)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnChip:
    """A sketch's use of a chip's memories, as functions of real knobs `[..., knob]`. Padding after them is ignored.

    It is a pytree, so it can be an argument of a jitted function. `names` labels the margins.
    """

    bands: tuple[_BandTiles, ...]
    names: tuple[str, ...] = field(metadata={"static": True})

    def tiles(self, knobs: Float[ArrayLike, "*batch knob"]) -> list[Float[Array, "*batch axis 2"]]:
        """Each band's tiles for these knobs. A quotient is rounded up, and keeps the slope that it had."""
        knobs = jnp.asarray(knobs).astype(float)
        knobs_and_one = jnp.concatenate([knobs, jnp.ones((*knobs.shape[:-1], 1), knobs.dtype)], axis=-1)
        return [band.tiles(knobs_and_one) for band in self.bands]

    def margins(self, knobs: Float[ArrayLike, "*batch knob"]) -> Float[Array, "*batch test"]:
        """The room left in each memory: `log((1 + budget) / (1 + aligned peak))` for each of `names`.

        The schedule fits if none is negative.
        """
        if not self.bands:
            return jnp.zeros((*jnp.shape(knobs)[:-1], 0))
        by_band = [memory.margins(band.table, tiles) for band, tiles in zip(self.bands, self.tiles(knobs))]
        return jnp.concatenate(by_band, axis=-1)

    def peaks(self, knobs: Float[ArrayLike, "*batch knob"]) -> Float[Array, "*batch 10"]:
        """The bytes for each of `FEATURE_NAMES`, in the band that needs the most."""
        largest = jnp.zeros((*jnp.shape(knobs)[:-1], len(FEATURE_NAMES)))
        for band, tiles in zip(self.bands, self.tiles(knobs)):
            peaks = memory.peaks(band.table, tiles)
            without_main_memory = jnp.concatenate([peaks.plain[..., 1:], peaks.aligned[..., 1:]], axis=-1)
            largest = jnp.maximum(largest, without_main_memory)
        return largest


def on_chip(sketch: Sketch, hardware: Hardware, ratio: float = 0.5) -> OnChip:
    """The model of a sketch's on-chip memory on an NPU, where a tile may fill the share `ratio` of each memory."""
    reader = GraphReader(sketch.graph, fuse=False)
    analysis = KernelAnalysis(reader.kernel, Chip(hardware, ratio))
    formulas = _tile_formulas(sketch, reader, analysis)
    knob_positions = {knob.number: position for position, knob in enumerate(sketch.tape.knobs)}
    bands = []
    names = []
    for band, axes in analysis.bands.items():
        table = build_memory_table(analysis, band)
        bands.append(_tabulate(table, [formulas[axis.key] for axis in axes], knob_positions))
        suffix = f" in band {band}" if len(analysis.bands) > 1 else ""
        names += [test.scope + suffix for test in table.fit_tests]
    return OnChip(tuple(bands), tuple(names))


def _tile_formulas(sketch: Sketch, reader: GraphReader, analysis: KernelAnalysis) -> dict[AxisKey, TileFormulas]:
    """Each axis's tiles: from the deepest operation that splits it, or else the least that any stage holds of it."""
    formulas: dict[AxisKey, TileFormulas] = {}
    unsplit_tiles = {key: axis.size for key, axis in analysis.axes.items()}
    splits = splits_by_operation(sketch.state)
    for op in sorted(splits, key=lambda op: -len(all_axes(op))):
        for stage in splits[op]:
            for axis in stage.roots:
                loop = reader.loops.get(OperationLoop(op, axis))
                if loop is None or loop.inner:
                    continue
                if tiles := stage.split_tiles(axis):
                    formulas.setdefault(loop.key, tiles)
                unsplit_tiles[loop.key] = min(unsplit_tiles[loop.key], stage.unsplit_tile(axis))
    for key, size in unsplit_tiles.items():
        constant = TileFormula((size,))
        formulas.setdefault(key, TileFormulas(constant, constant))
    return formulas


def _tabulate(table: MemoryTable, formulas: Sequence[TileFormulas], knob_positions: Mapping[int, int]) -> _BandTiles:
    """Put a band's formulas into arrays. The length of a split is always a number or a product of knobs."""
    constants = np.ones((2, len(formulas), 2), np.float32)
    knobs: dict[tuple[int, ...], list[int]] = {}
    for place in np.ndindex(constants.shape):
        side, axis, level = place
        factors = formulas[axis][level][side]
        constant = 1
        knobs[place] = []
        for factor in factors:
            if isinstance(factor, int):
                constant *= factor
            else:
                product = cast(Symbol, factor)
                constant *= product.scale
                knobs[place] += [knob_positions[number] for number in product.factors]
        constants[place] = constant
    slots = max(_LEAST_KNOB_SLOTS, *map(len, knobs.values()))
    knob_numbers = np.full((*constants.shape, slots), _NO_KNOB, np.int32)
    for place, positions in knobs.items():
        knob_numbers[place][: len(positions)] = positions
    return _BandTiles(table, constants, knob_numbers)
