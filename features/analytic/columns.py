"""The `analytic` set: what sets a kernel's time and TVM's columns cannot see. Every column is `log2(1 + x)`."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from costmodel.features.analytic import cpu, gpu
from costmodel.features.analytic.body import Body, power
from costmodel.features.core.nests import LARGEST, Nests, gradient_stored
from costmodel.lowering.tabulation.walks import WARP

PER = 256.0
"""Work is given for this many trips: the iterations of the store that one core would run, were they shared evenly.
The column of those is named `turns` in stored models and data sets."""

_FAR_STRIDE = 4096.0
_LOOPS = ("inner0", "inner1", "inner2", "rolled0", "rolled1")
_TRAITS = ("extent", "reduces", "writes", "reads", "write_stride", "read_stride")
_COMMON = (
    "gpu", "clock_ghz", "turns", "iterations", "share", "flops", "multiply_adds", "element_bytes", "integer",
    "reduction", "guards", "branches", "scalarised", "recomputation", "allocated_bytes", "outer_iterations", "unrolled",
    "unrolled_reduction", "vector_depth", "parallel_depth", "written_in_body", "read_in_body", "written_hoisted",
    "read_hoisted", "packed", *(f"{loop}.{name}" for loop in _LOOPS for name in _TRAITS),
)  # fmt: skip
_MACHINE = (
    "tasks", "core_use", "lanes", "lane_use", "lane_remainder", "vectorised", "automatic", "lane_rolled", "lanes_4",
    "lanes_8", "lanes_16", "lanes_32", "lanes_64", "contested", "written_stride", "read_stride", "contiguous_reads",
    "strided_reads", "broadcast_reads", "registers", "accumulators", "spilled", "code", "l1_traffic", "l2_traffic",
    "l3_traffic", "threads", "virtual_threads", "shared_bytes", "resident_blocks", "occupancy", "waves", "tail_use",
    "written_sectors", "read_sectors", "read_lanes", "conflicts", "runs", "barriers", "auto_unroll",
    "fetch_rounds", "fetch_use",
)  # fmt: skip
WORK = {
    "cpu": (
        "vector_arithmetic", "automatic_arithmetic", "unrolled_arithmetic", "scalar_arithmetic", "dependency",
        "division", "math_call", "load", "gather", "store", "scatter", "spill", "branch", "index", "loop",
        "false_sharing", "l2", "l3", "memory", "launch", "allocation", "packing",
    ),
    "gpu": (
        "arithmetic", "math_call", "dependency", "shared_load", "shared_store", "bank_conflict", "global_request",
        "l2_read", "l2_write", "memory", "memory_latency", "spill", "indexed_local", "branch", "index", "loop",
        "barrier", "fetch_latency", "block", "launch",
    ),
}  # fmt: skip
"""The kinds of work that the analytic model prices."""

_OVERLAPPING = (
    "arithmetic", "dependency", "shared_load", "bank_conflict", "global_request", "l2_read", "l2_write", "memory",
    "memory_latency", "index", "barrier", "fetch_latency",
)  # fmt: skip
"""A GPU runs a kernel's stores side by side, so each row also gets the whole schedule's work of these kinds."""

NAMES = (
    *_COMMON,
    *_MACHINE,
    *(f"whole.{name}" for name in _OVERLAPPING),
    *(f"{kind}.{name}" for kind, names in WORK.items() for name in names),
)


def extract(nests: Nests, machine: Mapping[str, ArrayLike]) -> Float[Array, "column S N"]:
    """Columns that belong to the other kind of machine are 0."""
    is_gpu = "threads_per_core" in machine
    kind, module = ("gpu", gpu) if is_gpu else ("cpu", cpu)
    body = Body(nests, machine["cache_line_bytes"], module.COMPILER_UNROLLS)
    quantities, work = module.describe(body, machine)
    trips = body.iterations / machine["cores"] / (WARP if is_gpu else 1)
    longest = jnp.where(nests.mask, trips, 0.0).max(0)
    found = _common(body) | quantities | {f"{kind}.{name}": PER * value / trips for name, value in work.items()}
    found |= {
        "gpu": is_gpu,
        "clock_ghz": machine["clock_ghz"],
        "turns": PER * trips,
        "share": PER * trips / longest[None],
    }
    if is_gpu:
        found |= {
            f"whole.{name}": PER * (work[name] * jnp.float32(nests.mask)).sum(0) / longest for name in _OVERLAPPING
        }
    columns = [jnp.broadcast_to(jnp.asarray(found.get(name, 0.0), jnp.float32), trips.shape) for name in NAMES]
    return jnp.log1p(jnp.clip(gradient_stored(jnp.stack(columns)), 0.0, LARGEST)) / math.log(2)


def _common(body: Body) -> dict[str, Any]:
    nests = body.nests
    read = (~body.written)[None] & body.real
    adds, multiplies = nests.count("float_add"), nests.count("float_mul")
    outer = power(body.total(nests.outer))
    size = jnp.maximum(nests.tables.shape[:, :, 0], 1.0).prod(0)
    distinct, hoisted = power(body.log_distinct), power(body.log_hoisted)
    found = {
        "iterations": body.iterations,
        "flops": body.iterations
        * (adds + multiplies + nests.count("float_div", "float_cmp", "float_minmax", "float_call")),
        "multiply_adds": jnp.minimum(adds, multiplies),
        "element_bytes": nests.element.max(1),
        "integer": (body.loads[:, 0] > 0) & (adds + nests.count("float_minmax", "float_cmp") == 0),
        "reduction": body.loads[:, 0] > 0,
        "guards": nests.count("guard_cmp", "reduce_guard_cmp"),
        "branches": nests.count("float_branch", "int_branch") * nests.count("int_cmp"),
        "scalarised": nests.tables.scalarised,
        "recomputation": outer * nests.allocated[:, 0] / size,
        "allocated_bytes": nests.allocated[:, 0] * nests.element[:, 0] * jnp.float32(nests.tables.temporary),
        "outer_iterations": outer,
        "unrolled": power(body.log_unrolled),
        "unrolled_reduction": power(body.total(body.unrolled * jnp.float32(body.reduces))),
        "vector_depth": (body.vector * body.exists * body.loops_inside).sum(0),
        "parallel_depth": (jnp.float32(body.spread) * body.exists * body.loops_inside).max(0),
        "written_in_body": distinct[:, 0],
        "read_in_body": (distinct * jnp.float32(read)).sum(1),
        "written_hoisted": hoisted[:, 0],
        "read_hoisted": (hoisted * jnp.float32(read)).max(1),
        "packed": (nests.tables.packed > 0).sum(1),
    }
    writes, reads = body.uses[:, :, 0], (body.uses * jnp.float32(read)[None]).sum(2)
    strides = jnp.minimum(body.steps, _FAR_STRIDE) * body.uses
    traits = jnp.stack(
        [
            body.extent - 1,
            jnp.float32(body.reduces) + 0 * writes,
            writes,
            reads,
            strides[:, :, 0],
            (strides * jnp.float32(read)[None]).max(2),
        ],
        1,
    )
    for loop in _LOOPS:
        weight = body.nth(jnp.float32(body.serial) if loop.startswith("inner") else body.rolled, int(loop[-1]))
        found |= zip((f"{loop}.{name}" for name in _TRAITS), (weight[:, None] * traits).sum(0))
    return found
