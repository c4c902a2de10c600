"""The analysis of a store as the C back end builds it: as a register tile, whatever its loops' annotations say.

This follows the choices of `codegen/tiles.py`. As in `body.py`, a yes or no is a weight between 0 and 1. The choice of
the lane loop has no gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from costmodel.features.analytic import cpu
from costmodel.features.analytic.body import Body, StoreAnalysis, chunks, from_log, inner_sum, loop_sum, ramp
from costmodel.features.core.nests import Machine, PerBuffer, PerLoop, PerLoopAndBuffer, PerStore
from costmodel.lowering.math_costs import EXP_COST
from costmodel.schedule.steps import Annotation

NAMES = (
    "lanes", "lane_use", "vectorised", "along_reduction", "vectors", "accumulators", "reduced", "gathers", "scatter",
    "loads", "overrun", "loops",
)  # fmt: skip
"""The quantities that describe a register tile. Their columns start with `tile.`."""

_MULTIPLY_ADDS_IN_FLIGHT = 8.0
"""This many independent multiply-adds keep a core busy."""

_PARTIAL_RESULTS = 4
"""Vectors of partial results that a tile keeps when its lanes run along a reduction."""

_SCRATCH_REGISTERS = 2
_TYPICAL_ACCUMULATORS = 14.0
"""The most accumulators that the network is told of, so that its input does not depend on the machine's registers."""

_VECTOR_CONVERSION_COST = 0.2
"""The time to convert a vector of 16-bit floats at once, relative to converting it lane by lane."""

_NO_CANDIDATE = 1e9
"""The cost of a loop that cannot hold the lanes."""

_UNAFFECTED_BY_GUARDS = ("launch", "packing", "call")


class _TileLoops(NamedTuple):
    """The weights of a tile's spatial loops, and of the reduction loops that run around its accumulators."""

    spatial: PerLoop
    reductions: PerLoop


class _TileLanes(NamedTuple):
    """How a tile is vectorised.

    Attributes:
        width: The lanes of one vector.
        length: The extent of the spatial loop that the lanes would lie on, with the loops that are fused into it.
        vectors_per_element: The vectors that cover that loop, divided by its length.
        spatial: The weight of the lanes' lying on that loop.
        along_reduction: The weight of their lying on the last reduction loop instead.
        density: The instructions for one operation on one element.
        moves: The weight of each buffer's address changing from lane to lane.
        apart: The weight of each buffer's being gathered or scattered.
    """

    width: PerStore
    length: PerStore
    vectors_per_element: PerStore
    spatial: PerStore
    along_reduction: PerStore
    density: PerStore
    moves: PerBuffer
    apart: PerBuffer

    @property
    def vectorised(self) -> PerStore:
        return self.spatial + self.along_reduction

    @property
    def registers_per_result(self) -> PerStore:
        return 1 + self.spatial * (self.vectors_per_element - 1)


class _TileUse(NamedTuple):
    """What a tile holds and loads.

    Attributes:
        points: The elements that it computes.
        reduced: The iterations of its reduction loops.
        vectors: The registers that all of its results would take.
        held: The registers that the results of one piece of it take.
        operands: The different vectors or scalars of each buffer that one reduction step of the tile reads.
        loads: The loads of each buffer for one update of one register.
    """

    points: PerStore
    reduced: PerStore
    vectors: PerStore
    held: PerStore
    operands: PerBuffer
    loads: PerBuffer

    @property
    def reduces(self) -> PerStore:
        return ramp(self.reduced - 1)


def describe(body: Body, machine: Machine) -> StoreAnalysis:
    """What `cpu.describe` gives, with the quantities of the tile added and the work within a core replaced."""
    general = cpu.describe(body, machine)
    nests = body.nests
    smallest_element = jnp.where(_is_floating(body), 4.0, 1.0)  # Floats of 16 bits are computed in 32.
    width = machine["vector_bytes"] / jnp.maximum(nests.element[:, 0], smallest_element)
    loops = _tile_loops(body, width)
    lanes = _tile_lanes(body, loops, width)
    use = _tile_use(body, machine, loops, lanes)

    # A partial tile runs only its real iterations, where other compilers run a guard for the rest.
    needed = jnp.where((body.loads[:, 0] > 0) | nests.at_root, nests.tables.points / body.iterations, 1.0)
    useful = jnp.minimum(needed, 1.0)
    iterations = body.iterations * useful * 8 / (general.quantities["core_use"] * machine["cores"])

    work = {name: value if name in _UNAFFECTED_BY_GUARDS else value * useful for name, value in general.work.items()}
    work |= _arithmetic_work(body, machine, lanes, use, iterations)
    work |= _access_work(body, loops, lanes, use, iterations)
    work |= _overhead_work(body, lanes, use, iterations)
    quantities = {
        "lanes": lanes.length,
        "lane_use": 8 / (lanes.density * width),
        "vectorised": lanes.vectorised,
        "along_reduction": lanes.along_reduction,
        "vectors": use.vectors,
        "accumulators": jnp.minimum(use.vectors, _TYPICAL_ACCUMULATORS) * use.reduces,
        "reduced": use.reduced,
        "gathers": (lanes.apart * body.read).sum(1),
        "scatter": lanes.apart[:, 0],
        "loads": 8 * (use.operands * body.read).sum(1) / use.vectors,
        "overrun": 16 * (1 / useful - 1),
        "loops": (loops.spatial * body.exists).sum(0),
    }
    return StoreAnalysis(general.quantities | {f"tile.{name}": quantities[name] for name in NAMES}, work)


def _is_floating(body: Body) -> Array:
    return body.nests.count("float_add", "float_mul", "float_div", "float_minmax", "float_call", "float_cmp") > 0


def _innermost(loops: PerLoop, barriers: PerLoop) -> PerLoop:
    """Those among `loops` that have no barrier inside them."""
    return loops * ramp(1 - inner_sum(barriers))


def _tile_loops(body: Body, width: PerStore) -> _TileLoops:
    """Sort the innermost loops that are free to move: those that are serial, and lie around no other store."""
    nests = body.nests
    reduces = jnp.float32(body.reduces)
    parallel = jnp.float32(nests.is_kind(Annotation.PARALLEL))
    shared = jnp.float32(body.around_others)
    own = _innermost(1 - shared, shared)
    free = _innermost(own * (1 - parallel), parallel * body.exists)
    inner = _innermost(free * (1 - reduces), reduces * body.exists)
    reductions = _innermost(free * reduces, (1 - reduces - inner) * body.exists)

    # If the loops inside the reductions do not fill one vector, those just outside join them.
    joined = _innermost(free * (1 - reduces), (reduces - reductions) * body.exists)
    too_short = ramp(2 * (width - body.product(inner)))
    spatial = inner + too_short[None] * (joined - inner)

    # With no spatial loop of its own, the tile borrows its lanes from the loop just outside it.
    enclosing = _innermost(own * (1 - reduces), (1 - reductions) * body.exists)
    has_none = ramp(1 - (spatial * body.exists).sum(0))
    return _TileLoops(jnp.maximum(spatial, enclosing * has_none[None]), reductions)


def _tile_lanes(body: Body, loops: _TileLoops, width: PerStore) -> _TileLanes:
    nests = body.nests
    reduces = ramp(body.product(loops.reductions) - 1)
    strided: PerLoopAndBuffer = body.uses * ramp(body.strides - 1)
    gathers = (strided * body.read[None]).sum(2)
    scatters = strided[:, :, 0]
    stores_per_update = 1 - 0.9 * reduces
    lane = _cheapest_loop(body, loops.spatial, gathers + stores_per_update[None] * scatters, width)
    has_lane = lane.sum(0)
    length = _fused_length(body, loops.spatial, lane)

    # Vectors gain nothing if they are only gathered and added, or only scattered, unless they call math functions.
    gathered = ramp((lane * gathers).sum(0))
    scattered = (lane * scatters).sum(0)
    only_gathered = ramp(2 - body.read.sum(1)) * gathered * (1 - (lane * body.vector).sum(0))
    pays = jnp.maximum(ramp(nests.count("float_call")), 1 - reduces * only_gathered - (1 - reduces) * scattered)

    # Where the lanes would be gathered, they run along the last reduction loop instead, if that is contiguous.
    last = body.nth_innermost(loops.reductions, 0)
    run = _extent_of(body, last)
    contiguous = ramp(last.sum(0)) * (1 - ramp((last * gathers).sum(0))) * (1 - ramp(nests.count("select")))
    long_enough = ramp(1 + run - width * (1 + 3 * has_lane))
    along = contiguous * jnp.maximum(1 - has_lane, gathered) * long_enough
    spatial = has_lane * pays * (1 - along)

    # A loop shorter than a vector takes two smaller ones, unless its length is a power of two.
    nearest_power_of_two = jnp.exp2(jnp.round(jnp.log2(length)))
    takes_two = (length < width) & (jnp.abs(length - nearest_power_of_two) > 0.5)
    vectors_per_element = (chunks(length, width) + jnp.float32(takes_two)) / length
    scalar_tail = jax.lax.stop_gradient(jnp.round(run) % width) / run
    density = spatial * vectors_per_element + along * ((1 - scalar_tail) / width + scalar_tail) + (1 - spatial - along)

    moves = loop_sum(lane[:, :, None] * body.uses) * spatial[:, None]
    apart = loop_sum(lane[:, :, None] * strided) * spatial[:, None]
    return _TileLanes(width, length, vectors_per_element, spatial, along, density, moves, apart)


def _extent_of(body: Body, loop: PerLoop) -> PerStore:
    """The extent of the one loop with this weight, or 1 if there is none."""
    return 1 + (loop * (body.extent - 1)).sum(0)


def _cheapest_loop(body: Body, candidates: PerLoop, strided_accesses: PerLoop, width: PerStore) -> PerLoop:
    """A weight of 1 on the candidate on which lanes take the least time an element. The inner one wins a tie."""
    level = body.nests.level
    cost = (1 + 2 * strided_accesses) / jnp.minimum(body.extent, width[None])
    cost = cost * (1 - 1e-4 * jnp.float32(level))
    cost = jax.lax.stop_gradient(jnp.where(candidates * body.exists > 0, cost, _NO_CANDIDATE))
    return jnp.float32((jnp.argmin(cost, 0)[None] == level) & (cost < _NO_CANDIDATE))


def _fused_length(body: Body, spatial: PerLoop, lane: PerLoop) -> PerStore:
    """The extent of the lane loop, times those of the tile's loops that continue it in every buffer."""
    strides = body.strides * jnp.float32(body.uses > 0)
    extent = _extent_of(body, lane)
    lane_span = loop_sum(lane[:, :, None] * strides) * extent[:, None]
    continues = jnp.float32((jnp.abs(strides - lane_span[None]) < 0.5).all(2))
    return extent * body.product(spatial * (1 - lane) * continues)


def _tile_use(body: Body, machine: Machine, loops: _TileLoops, lanes: _TileLanes) -> _TileUse:
    points = body.product(loops.spatial)
    reduced = body.product(loops.reductions)
    vectors = jnp.maximum(points * lanes.registers_per_result, 1 + (_PARTIAL_RESULTS - 1) * lanes.along_reduction)
    held = jnp.minimum(vectors, jnp.maximum(machine["vector_registers"] - _SCRATCH_REGISTERS, 1.0))
    elements = from_log(body.log_reached(loops.spatial))
    operands = elements * (1 + lanes.moves * (lanes.vectors_per_element - 1)[:, None])

    # In a reduction, the accumulators of a piece share their operands. An elementwise store loads each one anew.
    shared_loads = jnp.minimum(operands / jnp.sqrt(vectors * held)[:, None], 1.0) * body.read * body.loads
    elementwise_loads = (1 - ramp(reduced - 1))[:, None] * lanes.moves * body.read * body.loads
    return _TileUse(points, reduced, vectors, held, operands, jnp.maximum(shared_loads, elementwise_loads))


def _arithmetic_work(
    body: Body, machine: Machine, lanes: _TileLanes, use: _TileUse, iterations: PerStore
) -> dict[str, Array]:
    """The work of the arithmetic units, for a core that runs so many iterations."""
    nests = body.nests
    instructions = iterations * lanes.density
    operations = nests.count("float_add", "float_mul", "float_cmp", "float_minmax", "select") - body.multiply_adds
    operations = jnp.maximum(operations, body.accumulates * jnp.where(_is_floating(body), 1.0, 2.0))
    slowness = machine["vector_bytes"] / machine["flops_per_cycle"]
    loaded = use.loads.sum(1) / jnp.maximum(body.read.sum(1), 1.0)
    return {
        "vector_arithmetic": instructions * operations * lanes.vectorised * slowness,
        "scalar_arithmetic": iterations * operations * (1 - lanes.vectorised),
        "dependency": instructions * use.reduces * ramp(1 - use.held / _MULTIPLY_ADDS_IN_FLIGHT) / use.held,
        "division": instructions * nests.count("float_div"),
        "math_call": instructions * (nests.count("math_cost") / EXP_COST),
        "conversion": instructions * _conversions(body, lanes) * jnp.maximum(loaded, 1 / use.reduced),
        # This back end leaves no vectorising to the compiler, so these two kinds stand for other work: combining the
        # lanes of partial results, and entering a tile.
        "automatic_arithmetic": lanes.along_reduction * iterations / use.reduced * lanes.width,
        "unrolled_arithmetic": _tiles_entered(use, iterations),
    }


def _conversions(body: Body, lanes: _TileLanes) -> PerStore:
    """The conversions of one instruction. Around math functions, 16-bit floats are converted a vector at a time."""
    nests = body.nests
    on_vectors = ramp(nests.count("float_call")) * jnp.float32((nests.element == 2).any(1)) * lanes.vectorised
    return cpu.conversions(body) * (1 - on_vectors * (1 - _VECTOR_CONVERSION_COST))


def _access_work(
    body: Body, loops: _TileLoops, lanes: _TileLanes, use: _TileUse, iterations: PerStore
) -> dict[str, Array]:
    """The loads and stores. With reduction loops outside the tile, the results are loaded as well as stored."""
    outer_reductions = ramp(body.log_product(jnp.float32(body.reduces) - loops.reductions))
    results = iterations / use.reduced * (1 + outer_reductions)
    scattered = lanes.apart[:, 0]
    return {
        "load": iterations * lanes.density * (use.loads * (1 - lanes.apart)).sum(1),
        "gather": iterations * (use.loads * lanes.apart).sum(1),
        "store": results * lanes.registers_per_result * (1 - scattered),
        "scatter": results * scattered,
        "spill": jnp.zeros_like(iterations),
    }


def _overhead_work(body: Body, lanes: _TileLanes, use: _TileUse, iterations: PerStore) -> dict[str, Array]:
    """The branches, index divisions and loop trips. Guards are tested once for each tile."""
    nests = body.nests
    instructions = iterations * lanes.density
    conditions = instructions * nests.count("float_branch", "int_branch")
    guards = _tiles_entered(use, iterations) * nests.count("guard_cmp", "reduce_guard_cmp")
    return {
        "branch": conditions + guards,
        "index": instructions * nests.count("int_div", "target_div"),
        "loop": instructions / use.held,
    }


def _tiles_entered(use: _TileUse, iterations: PerStore) -> PerStore:
    return iterations / (use.reduced * use.points)
