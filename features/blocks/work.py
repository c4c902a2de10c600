"""The busiest core's work of each kind, for a block program. None of it grows with any of the GPU's resources."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from costmodel.features.blocks.compiled import Compiled, loaded
from costmodel.features.blocks.tiles import Tiles, flag, over_accesses, over_stores
from costmodel.features.core.nests import Machine

_SCHEDULERS = 4.0
"""A core has this many, each with a tensor core and some of the warps."""
_SHARED_BYTES_A_CYCLE, _SECTOR = 128.0, 32.0
_WARP_FLOPS = 4096.0
"""Of one tensor-core instruction."""


def _floor(x: Array) -> Array:
    """Rounded down, with the slope that it had before."""
    return jax.lax.stop_gradient(jnp.floor(x + 1e-4)) + (x - jax.lax.stop_gradient(x))


def _ceil(x: Array) -> Array:
    return jnp.maximum(-_floor(-x), 1)


class Placed(NamedTuple):
    """How the programs share a GPU."""

    per_core: Array  # programs of the busiest core
    resident: Array  # programs that a core can hold at once
    waves: Array
    turns: Array  # the waves, were the last one shorter for being partly empty
    fetches: Array  # how often each byte of an access comes from memory

    @classmethod
    def of(cls, tiles: Tiles, compiled: Compiled, machine: Machine) -> "Placed":
        launch, _, access = tiles
        registers = jnp.minimum(compiled.registers, 2 * machine["vector_bytes"]) * compiled.threads
        shared = jnp.maximum(compiled.shared_bytes + machine["shared_reserved_bytes"], 1)
        slots = jnp.minimum(machine["threads_per_core"] / compiled.threads, machine["blocks_per_core"])
        fitting = _floor(jnp.minimum(machine["l1_bytes"] / shared, slots))
        resident = jnp.maximum(jnp.minimum(fitting, machine["registers_per_core"] / registers), 1)
        per_core = _ceil(launch.programs / machine["cores"])

        # The programs in flight cover a rectangle of tiles, and those that need the same tile fetch it once.
        flight, group = machine["cores"] * resident, jnp.minimum(launch.group, launch.rows)
        across = jnp.clip(flight / group, 1, launch.columns)
        down = jnp.clip(jnp.maximum(jnp.minimum(flight, group), flight / launch.columns), 1, launch.rows)
        planes = launch.programs / (launch.rows * launch.columns)
        plane, same_row = access.tensor_bytes / planes, access.by_row * (1 - access.by_column)
        # A tile is fetched again by later programs, unless all that was read in between fits in L2.
        between = over_stores(
            (1 - access.writes) * plane * jnp.where(access.by_row > 0, group / launch.rows, 1.0)
        ) / jnp.where(same_row > 0, jnp.maximum(launch.columns / 16, 1), 1.0)
        between = jnp.maximum(between, plane * jnp.where(same_row > 0, group / launch.rows, 1.0))
        missed = 1 / (1 + (machine["l2_bytes"] / 2 / jnp.maximum(between, 1)) ** 2)
        again = jnp.where(access.by_column > 0, 1.0, launch.columns / across)
        again *= jnp.where(access.by_row > 0, 1.0, launch.rows / down)
        waves = _ceil(per_core / _floor(resident))
        return cls(per_core, resident, waves, jnp.maximum(per_core / resident, 1), 1 + (again - 1) * missed)


def sectors(tiles: Tiles, machine: Machine) -> Array:
    """The 32-byte sectors that a tile of each access takes from L2. An unaligned row straddles one more line."""
    access, line = tiles.access, machine["cache_line_bytes"]
    run = access.inner * access.element_bytes
    start = jnp.minimum(2**access.alignment * access.element_bytes, line)
    return access.filled / jnp.maximum(access.inner, 1) * (jnp.maximum(run, start) + line - start) / _SECTOR


def work(tiles: Tiles, compiled: Compiled, placed: Placed, machine: Machine) -> dict[str, Array]:
    """Cycles, or events of about one cost, as `[1, store, batch]`."""
    launch, store, access = tiles
    per_core, resident, waves, turns, fetches = placed
    runs = store.real * jnp.where(store.in_loop > 0, launch.steps, 1.0)
    reads = access.real * jnp.where(access.in_loop > 0, launch.steps, 1.0)
    last = flag(jnp.arange(runs.shape[1]) == runs.shape[1] - 1)[None, :, None]
    # With fewer warps than schedulers, a core takes as long as if it had them all.
    issue = jnp.maximum(per_core, turns * _SCHEDULERS / launch.warps)

    points = jnp.maximum(store.m * store.n * store.k, compiled.threads)
    lanes, moved = machine["flops_per_cycle"] / 2, sectors(tiles, machine) * reads
    wide, staged = flag(compiled.vector > 1), flag(access.operand > 0)
    requests, tile_bytes = compiled.requests * reads, access.rows * access.inner * access.element_bytes
    by_hand = staged * (1 - compiled.pipelined * machine["async_copies"])
    converted = access.writes * flag(over_stores(store.dot) > 0)
    warp_steps = compiled.tensor_flops / _WARP_FLOPS / (1 + compiled.warp_group) + points * store.operations / 32
    limit = compiled.register_limit(machine)
    waits = loaded(tiles, reads * (1 - compiled.pipelined)) / jnp.maximum(loaded(tiles, 1 - compiled.pipelined), 1)
    ahead = over_accesses(reads * compiled.pipelined / jnp.maximum(compiled.buffers, 1) ** 2) / 2
    traffic = over_accesses(access.tensor_bytes * fetches)
    spilling = per_core * runs * store.held * launch.warps
    return {
        "tensor_core": issue * runs * compiled.tensor_flops / machine["tensor_flops_per_cycle"],
        "arithmetic": issue * runs * points * store.operations / lanes,
        "math_call": issue * runs * points * store.math_calls * 4 / lanes,
        "dependency": waves * (runs * 8 * warp_steps + 4 * over_accesses(requests)) / launch.warps,
        "shared_load": per_core * runs * compiled.fragment_bytes / _SHARED_BYTES_A_CYCLE,
        "shared_store": per_core
        * over_accesses((by_hand + 2 * converted) * reads * tile_bytes)
        / _SHARED_BYTES_A_CYCLE,
        "spill": spilling * jnp.maximum(compiled.registers - limit, 0),
        "accumulator_spill": spilling * jnp.maximum(compiled.accumulators + 16 - limit, 0),
        "wide_access": issue * over_accesses(wide * requests),
        "narrow_access": issue * over_accesses((1 - wide) * requests),
        "l2_read": per_core * loaded(tiles, moved),
        "l2_write": per_core * over_accesses(access.writes * moved),
        "memory": traffic * machine["clock_ghz"] / machine["memory_gb_per_s"],
        "memory_latency": turns * waits,
        "pipeline_latency": turns * ahead,
        "barrier": turns * runs * store.reduces * jnp.log2(2 * launch.warps),
        "loop": issue * runs * launch.warps,
        "wave": waves * last,
        "program": per_core * last,
        "launch": jnp.ones_like(resident) * last,
    }


def bounds(tiles: Tiles, machine: Machine) -> tuple[Array, Array]:
    """The nanoseconds of the useful operations at the peak rate, and of the inputs and outputs at the bandwidth."""
    store = tiles.store
    dots = over_stores(store.dot * store.points * store.operand_bytes) / machine["tensor_flops_per_cycle"]
    others = over_stores(store.points * store.operations) / machine["flops_per_cycle"]
    cycles = jnp.maximum(dots, others) / machine["cores"]
    return cycles / machine["clock_ghz"], tiles.launch.compulsory_bytes / machine["memory_gb_per_s"]
