"""The `triton` set: what sets a block program's time. Every column is `log2(1 + x)`."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from costmodel.features.blocks.compiled import Compiled, loaded
from costmodel.features.blocks.tiles import Tiles, over_accesses, over_stores
from costmodel.features.blocks.work import Placed, bounds, sectors, work
from costmodel.features.core.nests import LARGEST, Machine

KINDS = (
    "tensor_core", "arithmetic", "math_call", "dependency", "shared_load", "shared_store", "spill", "accumulator_spill",
    "wide_access", "narrow_access", "l2_read", "l2_write", "memory", "memory_latency", "pipeline_latency", "barrier",
    "loop", "wave", "program", "launch",
)  # fmt: skip
TIMES = (*(f"time.{name}" for name in KINDS), "least.compute", "least.memory")
"""In nanoseconds. Only these depend on the GPU's resources, and none of them grows with a resource."""

_FAMILIES = ("warp_groups", "volta", "rocm")
"""Instruction sets other than Ampere's, which thus stands in for one that a model has not seen."""
_PROGRAM = (
    "warps", "stages", "steps", "programs", "rows", "columns", "group", "shared_bytes", "accumulators", "staging",
    "pointers", "registers", "program_registers", "typical.resident", "typical.warps", "typical.waves",
    "typical.traffic", "typical.excess", "tile.m", "tile.n", "tile.k", "tile.use", "dot", "in_loop", "operations",
    "math_calls", "warp_group", "warp_rows", "warp_columns", "redundancy", "intensity", "requests", "written_vector",
)  # fmt: skip
_OF_LOAD = (
    "aligned", "rows_aligned", "alignment", "vector", "per_thread", "run_bytes", "buffers", "tensor_bytes",
    "typical_fetches",
)  # fmt: skip
NAMES = (*_FAMILIES, *_PROGRAM, *(f"load{slot}.{name}" for slot in range(2) for name in _OF_LOAD), *TIMES)

_TYPICAL = {
    "cores": 108.0, "l1_bytes": 164.0 * 1024, "l2_bytes": 32.0 * 2**20, "threads_per_core": 2048.0,
    "blocks_per_core": 32.0, "shared_reserved_bytes": 1024.0,
}  # fmt: skip
"""The network may not see a GPU's resources, so it sees how the program would sit on these."""
_SET = 15.0
"""A flag's value, and the scale of a share, which gives them a range like that of the other columns."""


def extract(tiles: Tiles, machine: Machine) -> Float[Array, "column S N"]:
    compiled = Compiled.of(tiles, machine)
    cycles = work(tiles, compiled, Placed.of(tiles, compiled, machine), machine)
    times = [*(cycles[kind] / machine["clock_ghz"] for kind in KINDS), *bounds(tiles, machine)]
    return stacked(tiles, NAMES, _described(tiles, compiled, machine) | dict(zip(TIMES, times)))


def stacked(tiles: Tiles, names: tuple[str, ...], columns: dict[str, Any]) -> Float[Array, "column S N"]:
    values = jnp.concatenate([jnp.broadcast_to(columns[name], tiles.store.real.shape) for name in names])
    return jnp.log1p(jnp.minimum(values, LARGEST)) / math.log(2)


def _described(tiles: Tiles, compiled: Compiled, machine: Machine) -> dict[str, Any]:
    launch, store, access = tiles
    file = {"vector_bytes": machine["vector_bytes"], "registers_per_core": 512 * machine["vector_bytes"]}
    typical = Placed.of(tiles, compiled, _TYPICAL | file)
    points, runs = store.m * store.n * store.k, jnp.where(store.in_loop > 0, launch.steps, 1.0)
    limit = jnp.minimum(2 * file["vector_bytes"], file["registers_per_core"] / compiled.threads)
    staged = jnp.maximum(over_stores(compiled.pipelined), machine["rocm"] * launch.loops)
    columns = {name: _SET * machine[name] for name in _FAMILIES} | {
        "warps": launch.warps,
        "stages": jnp.minimum(staged, 1) * jnp.maximum(launch.stages - 1, 0),
        "steps": launch.steps,
        "programs": launch.programs,
        "rows": launch.rows,
        "columns": launch.columns,
        "group": jnp.minimum(launch.group, launch.rows),
        "shared_bytes": compiled.shared_bytes / 1024,
        "accumulators": compiled.accumulators,
        "staging": compiled.staging,
        "pointers": compiled.pointers,
        "registers": compiled.registers,
        "program_registers": compiled.registers * compiled.threads,
        "typical.resident": typical.resident,
        "typical.warps": jnp.minimum(typical.resident, typical.per_core) * launch.warps,
        "typical.waves": launch.programs / (_TYPICAL["cores"] * typical.resident),
        "typical.traffic": 1024 * over_accesses(access.tensor_bytes * typical.fetches) / store.points,
        "typical.excess": _SET * jnp.maximum(compiled.registers / limit - 0.75, 0),
        "tile.m": store.m,
        "tile.n": store.n,
        "tile.k": store.k,
        "tile.use": _SET * store.points / (points * runs * launch.programs),
        "dot": _SET * store.dot,
        "in_loop": _SET * store.in_loop,
        "operations": store.operations,
        "math_calls": store.math_calls,
        "warp_group": _SET * compiled.warp_group,
        "warp_rows": compiled.warp_rows,
        "warp_columns": compiled.warp_columns,
        "redundancy": compiled.tensor_flops / points,
        "intensity": points / jnp.maximum(loaded(tiles, sectors(tiles, machine)), 1) * store.dot,
        "requests": over_accesses(compiled.requests) / launch.warps,
        "written_vector": over_accesses(access.writes * compiled.vector),
    }
    of_load = {
        "aligned": _SET * access.aligned,
        "rows_aligned": _SET * access.rows_aligned,
        "alignment": access.alignment,
        "vector": compiled.vector,
        "per_thread": compiled.per_thread,
        "run_bytes": access.inner * access.element_bytes,
        "buffers": compiled.buffers,
        "tensor_bytes": access.tensor_bytes / 2**16,
        "typical_fetches": typical.fetches,
    }
    reads = access.real * (1 - access.writes)
    return columns | {f"load{n}.{name}": (reads * each)[n : n + 1] for n in range(2) for name, each in of_load.items()}
