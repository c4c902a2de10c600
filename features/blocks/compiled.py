"""What Triton's compiler makes of one program: its vectors, pipeline, registers, shared memory and instructions.

All this depends on the GPU's instruction set, and on none of its resources.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from costmodel.features.blocks.tiles import Tiles, flag, over_accesses, over_stores
from costmodel.features.core.nests import Machine

MOST_THREADS, _MOST_ELEMENTS, _LEAST_DOT_BYTES = 1024, 2**20, 32
_VECTOR_BYTES, _LEAST_COPY_BYTES = 16.0, 4.0
_GROUP_ROWS, _GROUP_WARPS, _MOST_GROUP_REGISTERS = 64, 4, 128
_OTHER_REGISTERS = 24.0

LIMITS = (
    "num_warps is {0:.0f}, and must be a power of two.",
    "A block size is not a power of two.",
    "A dot sums over a block of {0:.0f}, and needs one of at least {1:.0f}.",
    "A tile has {0:.0f} elements, and the limit is {1:.0f}.",
    "It has {0:.0f} threads, and the limit is {1:.0f}.",
    "It needs {0:.0f} bytes of shared memory, and the limit is {1:.0f}.",
    "One tensor-core instruction needs {0:.0f} registers a thread, and these threads can have {1:.0f}.",
    "num_stages is 0, which Triton refuses for a loop on AMD's GPUs.",
)
"""Why a configuration cannot run, with places for what it needs and what it may have."""


class Compiled(NamedTuple):
    """Arrays `[access, store, batch]`, with an axis of 1 where they do not vary along it."""

    threads: Array
    per_thread: Array  # elements of an access
    vector: Array  # elements that one instruction moves
    requests: Array  # a warp's instructions, for all the warps
    pipelined: Array
    buffers: Array  # in shared memory
    warp_group: Array  # whether a dot takes Hopper's instructions, which span four warps and read shared memory
    warp_rows: Array  # of the part of a dot that one warp computes
    warp_columns: Array
    accumulators: Array  # registers a thread
    staging: Array  # for loaded values on their way
    pointers: Array
    registers: Array
    shared_bytes: Array
    fragment_bytes: Array  # that a dot reads from shared memory
    tensor_flops: Array  # as float16, with padding

    @classmethod
    def of(cls, tiles: Tiles, machine: Machine) -> "Compiled":
        launch, store, access = tiles
        rocm, warp = machine["rocm"] > 0, machine["vector_bytes"] / 4
        threads, elements, width = launch.warps * warp, access.rows * access.inner, jnp.maximum(access.element_bytes, 1)
        per_thread = access.real * jnp.maximum(elements / threads, 1)
        widest = jnp.minimum(jnp.minimum(_VECTOR_BYTES / width, access.inner), per_thread)
        vector = jnp.maximum(access.aligned * widest, 1)

        staged = flag(access.operand > 0)
        can = launch.loops * flag((rocm | (machine["async_copies"] > 0)) & (launch.stages > 1.5))
        pipelined = can * staged * access.in_loop * flag(vector * width >= _LEAST_COPY_BYTES)
        grouped = store.dot * machine["warp_groups"] * flag((store.m >= _GROUP_ROWS) & (launch.warps >= _GROUP_WARPS))
        buffers = staged + pipelined * jnp.maximum(launch.stages - 2 + grouped, 0)
        shared = _shared_bytes(tiles, buffers, pipelined, machine)

        squarest = jnp.sqrt(launch.warps * store.m / store.n)
        by_rows = jnp.maximum(grouped, flag(over_stores(store.chained) > 0)) > 0
        down = jnp.minimum(jnp.where(by_rows, launch.warps, squarest), jnp.minimum(store.m / 16, launch.warps))
        down = jnp.maximum(down, 1)
        least = jnp.where(rocm & (jnp.minimum(store.m, store.n) >= 32), 32.0, 16.0)
        rows = jnp.maximum(store.m / down, least)
        columns = jnp.maximum(store.n * down / launch.warps, least / (2 - jnp.maximum(flag(rocm), machine["volta"])))
        read = jnp.where(grouped > 0, rows / 16 * (_GROUP_ROWS + columns) / _GROUP_WARPS, rows + columns)

        results = jnp.where(store.dot > 0, rows * columns / warp, store.m * store.n / threads)
        accumulators = over_stores(store.held * results * store.result_bytes / 4)
        loads = 1 - access.writes
        in_registers = loads * (1 - pipelined * machine["async_copies"])
        staging = over_stores(in_registers * per_thread * jnp.maximum(width / 4, 1 / vector))
        pointers = over_stores(loads * access.in_loop * per_thread / vector)
        fragments = store.dot * (1 - grouped) * (rows + columns) * 8 / warp
        return cls(
            threads=threads,
            per_thread=per_thread,
            vector=vector,
            requests=launch.warps * per_thread / vector,
            pipelined=pipelined,
            buffers=buffers,
            warp_group=grouped,
            warp_rows=store.dot * rows,
            warp_columns=store.dot * columns,
            accumulators=accumulators,
            staging=staging,
            pointers=pointers,
            registers=accumulators + staging + pointers + fragments.max(1, keepdims=True) + _OTHER_REGISTERS,
            shared_bytes=shared,
            fragment_bytes=store.dot * launch.warps * read * store.k * store.operand_bytes,
            tensor_flops=store.dot * launch.warps * rows * columns * store.k * store.operand_bytes,
        )

    def register_limit(self, machine: Machine) -> Array:
        return jnp.minimum(machine["vector_registers"], machine["registers_per_core"] / self.threads)

    def limits(self, tiles: Tiles, machine: Machine) -> Float[Array, "limit 3 N"]:
        """For each of `LIMITS`: whether it is broken, what is needed, and what is allowed."""
        launch, store, _ = tiles
        least = (1 - machine["rocm"]) * store.dot * _LEAST_DOT_BYTES / jnp.maximum(store.operand_bytes, 1)
        short, zero = flag(store.k < least), jnp.zeros_like(launch.warps)
        depth, least = ((short * each).max(1, keepdims=True) for each in (store.k, least))
        one = self.warp_group * (jnp.minimum(self.warp_columns / 2, _MOST_GROUP_REGISTERS) + _OTHER_REGISTERS)
        capacities = [
            ((store.m * store.n).max(1, keepdims=True), _MOST_ELEMENTS),
            (self.threads, MOST_THREADS),
            (self.shared_bytes, machine["shared_bytes_per_block"]),
            (one.max(1, keepdims=True), self.register_limit(machine)),
        ]
        rows = [
            (launch.warps_power_of_two == 0, launch.given_warps, 0),
            (launch.powers_of_two == 0, 0, 0),
            (depth < least, depth, least),
            *((needed > allowed, needed, allowed) for needed, allowed in capacities),
            ((machine["rocm"] > 0) & (launch.stages == 0) & (launch.loops > 0), 0, 0),
        ]
        return jnp.array([[(jnp.asarray(each, jnp.float32) + zero)[0, 0] for each in row] for row in rows])


def _shared_bytes(tiles: Tiles, buffers: Array, pipelined: Array, machine: Machine) -> Array:
    """The buffers that are live at once. Those of two dots take turns, unless they are pipelined or loaded before the
    loop; on AMD's GPUs all do, unless some are pipelined. Volta's result passes through shared memory whole."""
    _, store, access = tiles
    tile = access.rows * access.inner * access.element_bytes
    held, result = buffers * tile, machine["volta"] * flag(over_stores(store.dot) > 0) * access.writes * tile
    passing = over_accesses(held * access.in_loop * (1 - pipelined)).max(1, keepdims=True)
    looped, before = over_stores(held * pipelined), over_stores(held * (1 - access.in_loop))
    on_amd = jnp.maximum(held.max((0, 1), keepdims=True), flag(looped > 0) * (looped + passing))
    shared = jnp.where(machine["rocm"] > 0, on_amd, before + looped + passing)
    return jnp.maximum(shared, result.max((0, 1), keepdims=True))


def loaded(tiles: Tiles, values: Array) -> Array:
    """Each store's sum over its loads."""
    return over_accesses(tiles.access.real * (1 - tiles.access.writes) * values)
