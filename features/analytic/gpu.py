"""A store on a GPU: occupancy, waves, coalescing, shared memory and registers."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from costmodel.features.analytic.body import Body, chunks, inner_sum, power, step
from costmodel.features.core.nests import WIDE_WARP
from costmodel.lowering.tabulation.walks import WARP
from costmodel.schedule.steps import BLOCKS, THREADS

COMPILER_UNROLLS = 16
_BANK_BYTES, _BANKS = 4, 32
_REGISTER_UNIT, _SCHEDULERS = 256.0, 4
"""A warp gets its registers in such units, from the file of one of a multiprocessor's schedulers."""
_BASE_REGISTERS, _MOST_REGISTERS = 24.0, 255.0
"""A thread's. Occupancy assumes that it takes up to the second on any machine, so a higher limit never costs."""


def _whole(x: Array) -> Array:
    """Rounded down, to at least 1, with the unrounded slope."""
    x = jnp.maximum(x, 1.0)
    return x + jax.lax.stop_gradient(jnp.floor(x * (1 + 1e-5)) - x)


def _multiple(x: Any, unit: ArrayLike, rounded: Callable[[Array], Array]) -> Array:
    """Rounded to a multiple of `unit`, with the unrounded slope."""
    slack = 1 - 1e-6 if rounded is jnp.ceil else 1 + 1e-6
    return x + jax.lax.stop_gradient(rounded(x / unit * slack) * unit - x)


def resident_blocks(machine: Mapping[str, ArrayLike], warps: Array, registers: Array, shared: Array) -> Array:
    """Blocks that a multiprocessor holds at once, if each has so many warps, registers a thread and shared bytes."""
    warp = machine["vector_bytes"] / 4
    each = _multiple(registers * warp, _REGISTER_UNIT, jnp.ceil)
    by_registers = _multiple(machine["registers_per_core"] / each, _SCHEDULERS, jnp.floor) / warps
    taken = _multiple(shared + machine["shared_reserved_bytes"], machine["shared_unit_bytes"], jnp.ceil)
    by_threads = jnp.minimum(machine["threads_per_core"] / (warps * warp), machine["blocks_per_core"])
    return _whole(jnp.minimum(by_threads, jnp.minimum(machine["l1_bytes"] / jnp.maximum(taken, 1.0), by_registers)))


def _log2(x: ArrayLike) -> Array:
    return jnp.round(jnp.log2(jnp.maximum(jax.lax.stop_gradient(x), 1.0))).astype(jnp.int32)


def _simulated_warp(body: Body, threads: Array, width: int) -> tuple[Array, Array]:
    """Simulate the middle warp of a block lane by lane: its shared-memory transactions over the fewest possible, and
    its sectors.

    Shared memory serves 32 lanes at a time, or 16 with elements of eight bytes.
    """
    nests = body.nests
    below, extent, stride = (
        jnp.round(jax.lax.stop_gradient(table))
        for table in (nests.tables.lane_below, nests.tables.lane_extent, nests.tables.lane_step)
    )
    threads = jnp.round(jax.lax.stop_gradient(threads))[:, None]
    lane = jnp.minimum(
        jnp.float32(jnp.arange(width)[:, None, None, None, None])
        + (width * jnp.floor(threads / (2 * width)))[None, None],
        (threads - 1)[None, None],
    )
    digit = jnp.floor((lane + 0.5) / below[None])
    digit -= extent[None] * jnp.floor((digit + 0.5) / extent[None])
    address = (digit.astype(jnp.int32) * jnp.clip(stride, -2e9, 2e9).astype(jnp.int32)[None]).sum(1)
    size, word = _log2(nests.element), _log2(_BANK_BYTES)
    sector = address >> jnp.maximum(_log2(body.cache_line) - size, 0)[None]
    words, wide = address[:WARP] >> jnp.maximum(word - size, 0)[None], jnp.maximum(size - word, 0)

    def fresh(each: Array) -> Array:
        return ~((each[:, None] == each[None]) & jnp.tri(len(each), k=-1, dtype=bool)[..., None, None, None]).any(1)

    depth = (
        ((((words[:, None] ^ words[None]) & ((_BANKS >> wide) - 1)[None, None]) == 0) & fresh(words)[None])
        .sum(1)
        .max(0)
    )
    return jnp.maximum(depth / (1 << wide), 1.0), fresh(sector).sum(0).astype(jnp.float32)


def describe(body: Body, machine: Mapping[str, ArrayLike]) -> tuple[dict[str, Array], dict[str, Array]]:
    """Quantities that describe each store, and its work by kind, counted for the busiest multiprocessor."""
    nests, cores, warp = body.nests, machine["cores"], machine["vector_bytes"] / 4
    threads, shared = jnp.maximum(nests.usage.threads, 1.0), nests.usage.shared_bytes
    blocks, warps = power(body.total(nests.is_kind(*BLOCKS))), chunks(threads, warp)
    scope = body.scope

    distinct = power(body.log_distinct) * jnp.float32(body.real)
    virtual = power(body.total(body.virtual))
    tile = jnp.maximum(nests.usage.local_bytes / 4, 1.0)
    wanted = _BASE_REGISTERS + tile + 2 * jnp.sqrt(tile)
    allowed = jnp.minimum(machine["vector_registers"], machine["registers_per_core"] / (warps * warp))
    registers, spilled = jnp.minimum(wanted, allowed), jnp.maximum(wanted - allowed, 0.0) / wanted
    resident = resident_blocks(machine, warps, jnp.minimum(wanted, _MOST_REGISTERS), shared)
    queue = chunks(blocks, cores)
    waves = blocks / (cores * resident)
    active = jnp.minimum(resident, queue) * warps
    outer = power(body.total(nests.outer))
    useful = jnp.where(
        scope["shared"][:, 0], jnp.minimum(outer * nests.allocated[:, 0] / body.iterations, 1.0), 1.0
    )  # of a fetch
    useful = jnp.maximum(useful, jnp.minimum(outer * warp / body.iterations, 1.0))
    share = (
        useful * queue / blocks * warps / threads
    )  # of all iterations, the warp instructions of the busiest multiprocessor
    iterations = body.iterations * share

    # One warp's request to each buffer.
    lanes = nests.tables.lanes
    log_vector = body.reached(body.vector)
    sectors = body.boxes(jnp.unstack(nests.tables.warp), jnp.log2(lanes) + log_vector).lines
    thread = nests.is_kind(*THREADS)
    last = jnp.float32(thread) * step(1 - inner_sum(jnp.float32(thread)))
    stride = jnp.minimum((last[:, :, None] * body.steps).sum(0), 1e9) * step(lanes - 1)
    rounded = jnp.round(jax.lax.stop_gradient(stride)).astype(jnp.int32)
    apart = jnp.minimum(jnp.float32(rounded & -rounded) * nests.element, _BANKS * _BANK_BYTES)
    conflicts = jnp.maximum(apart / jnp.maximum(nests.element, _BANK_BYTES) * lanes / WARP, 1.0)
    if WIDE_WARP in machine:  # the tables describe the first 32 lanes
        spills = step(2 * power(log_vector) * lanes * nests.element / machine["cache_line_bytes"] - 1)
        sectors *= 1 + step(threads / WARP - 1)[:, None] * step(lanes - WARP + 1) * jnp.maximum(
            spills, step(sectors - 1)
        )
    fills = scope["shared"][:, :1]
    # Where every dimension is a plain digit of the thread's number, a simulation replaces those estimates.
    exact = ((nests.tables.lane_step != 0).any(0) & ~fills) & (log_vector == 0)
    banks, counted = _simulated_warp(body, threads, 2 * WARP if WIDE_WARP in machine else WARP)
    conflicts, sectors = jnp.where(exact, banks, conflicts), jnp.where(exact, counted, sectors)
    run = 1 + (body.unrolled[:, :, None] * step(2 - body.steps) * (power(body.log_reach) - 1)).max(0)

    fetched = power(-body.log_hoisted - log_vector)
    requests = distinct * fetched * (body.bodies * share)[:, None] * jnp.where(body.written[None], 1.0, body.loads)
    reads, outside = requests * jnp.float32(~body.written)[None], requests * jnp.float32(scope["global"])
    flops = nests.count("float_add", "float_mul", "float_cmp", "float_minmax", "select")
    arithmetic = jnp.maximum(
        flops - jnp.minimum(nests.count("float_add"), nests.count("float_mul")), jnp.float32(body.loads[:, 0] > 0)
    )
    issue = iterations * arithmetic * 2 * warp / machine["flops_per_cycle"]
    fetches = power(body.total(nests.outer & body.serial)) * jnp.float32(scope["shared"][:, 0])
    rounds = body.iterations / (outer * threads) * power(-body.log_lanes)  # loads one after another in a thread
    held = nests.allocated * nests.element * jnp.float32(scope["global"])
    asked = (outside * sectors).sum(1) * machine["cache_line_bytes"] * cores
    once = jnp.minimum(held, body.footprints[0]).sum(1)
    missed = (
        once
        + jnp.maximum(asked * blocks / (queue * cores) - once, 0.0) * step(1 - machine["l2_bytes"] / (1 + once)) * 0.25
    )
    lane_free = power(-body.log_lanes)
    trips = body.rolled * body.exists * power(body.log_iterations[None] - inner_sum(body.log_extent)) * share[None]
    rolled_tile = step(body.reached(body.rolled) * jnp.float32(scope["local"])).sum(1)
    work = {
        "arithmetic": issue * nests.element.max(1).clip(min=4) / 4,
        "math_call": iterations * nests.count("float_call", "float_div"),
        "dependency": (issue + (reads * jnp.float32(scope["shared"])).sum(1))
        / (active * jnp.sqrt(distinct[:, 0] + 1e-3)),
        "shared_load": (reads * jnp.float32(scope["shared"]) / jnp.sqrt(jnp.minimum(run, 4.0))).sum(1),
        "shared_store": (requests * jnp.float32(scope["shared"]))[:, 0],
        "bank_conflict": (requests * jnp.float32(scope["shared"]) * (conflicts - 1)).sum(1),
        "global_request": outside.sum(1),
        "l2_read": (outside * sectors * jnp.float32(~body.written)[None]).sum(1),
        "l2_write": (outside * sectors)[:, 0],
        "memory": missed * machine["clock_ghz"] / machine["memory_gb_per_s"],
        "memory_latency": outside.sum(1) / (active * jnp.sqrt(power(body.log_unrolled))),
        "spill": iterations * spilled * jnp.float32(scope["local"].any(1)),
        "indexed_local": iterations * rolled_tile * step(jnp.log2(tile) - 3),
        "branch": iterations * lane_free * nests.count("float_branch", "int_branch", "guard_cmp", "reduce_guard_cmp"),
        "index": iterations * nests.count("int_div") * jnp.float32((scope["global"] & body.real).any(1)),
        "loop": trips.sum(0),
        "barrier": fetches * queue * warps / jnp.minimum(resident, queue),
        "fetch_latency": rounds * fetches * queue / jnp.minimum(resident, queue),
        "block": queue * jnp.float32(nests.at_root),
        "launch": jnp.float32(nests.at_root) + 0 * queue,
    }
    read = (~body.written)[None] & body.real
    quantities = {
        "tasks": blocks,
        "core_use": 8 * blocks / (queue * cores),
        "lanes": power(body.log_lanes),
        "lane_use": 8 * threads / (warps * warp),
        "vectorised": step(body.log_lanes),
        "written_stride": stride[:, 0],
        "read_stride": (stride * jnp.float32(read)).max(1),
        "registers": registers,
        "accumulators": tile,
        "spilled": 8 * spilled,
        "code": power(body.log_unrolled) * (arithmetic + 1),
        "l2_traffic": 16 * asked / body.iterations,
        "l3_traffic": 16 * missed / body.iterations,
        "threads": threads,
        "virtual_threads": virtual,
        "shared_bytes": shared,
        "resident_blocks": resident,
        "occupancy": 16 * active * warp / machine["threads_per_core"],
        "waves": waves,
        "tail_use": 8 * jnp.minimum(waves / chunks(blocks, cores * resident), 1.0),
        "written_sectors": sectors[:, 0],
        "read_sectors": (sectors * jnp.float32(read)).sum(1),
        "read_lanes": (lanes * jnp.float32(read)).sum(1),
        "conflicts": (conflicts * jnp.float32(scope["shared"]) * jnp.float32(body.real)).sum(1),
        "runs": (jnp.minimum(run, 8.0) * jnp.float32(read)).sum(1),
        "barriers": fetches,
        "fetch_rounds": rounds * jnp.float32(scope["shared"][:, 0]),
        "fetch_use": 8 * useful,
        "auto_unroll": nests.tables.auto_unroll,
    }
    return quantities, work
