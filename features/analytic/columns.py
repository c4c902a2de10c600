"""The `analytic` set: what sets a kernel's time and TVM's columns cannot see. Every column is `log2(1 + x)`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from costmodel.features.analytic import c_backend, cpu, gpu
from costmodel.features.analytic.body import Body, power
from costmodel.features.core.nests import C_BACKEND, LARGEST, Machine, Nests, gradient_stored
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

_OVERLAPPING = (
    "arithmetic", "dependency", "shared_load", "bank_conflict", "global_request", "l2_read", "l2_write", "memory",
    "memory_latency", "index", "barrier", "fetch_latency",
)  # fmt: skip
"""A GPU runs a kernel's stores side by side, so each row also gets the whole schedule's work of these kinds."""

FIRST = (
    *_COMMON,
    *_MACHINE,
    *(f"whole.{name}" for name in _OVERLAPPING),
    *(f"{kind}.{name}" for kind, names in WORK.items() for name in names),
)
"""The columns that files of format version 1 hold. Many of them depend on the machine's resources."""

KINDS = {"cpu": (*WORK["cpu"], "conversion", "conflict", "latency", "call"), "gpu": WORK["gpu"]}
"""The kinds of work that the analytic model prices."""
SLOTS = tuple("/".join(dict.fromkeys(filter(None, pair))) for pair in itertools.zip_longest(*KINDS.values()))
"""A CPU's n-th kind of work and a GPU's share a column."""

_BY_RESOURCES = (
    "core_use", "contested", "registers", "spilled", "l1_traffic", "l2_traffic", "l3_traffic", "resident_blocks",
    "occupancy", "waves", "tail_use", *(f"whole.{name}" for name in _OVERLAPPING),
)  # fmt: skip
_LATER = (
    "loads", "temporary", "root", "reduced", "inner_reduced", "index_adds", "index_multiplies", "index_divisions",
    "comparisons", "calls", "marked", "marked_length", "odd_lanes", "pragma", "inner_length", "outer_lanes",
    "outer_gathers", "task_bytes", "written_bytes", "read_bytes",
)  # fmt: skip
_PROGRAM = (
    *(name for name in (*_COMMON, *_MACHINE) if name not in (*_BY_RESOURCES, "clock_ghz", "turns")),
    "c_backend",
    "width",
    *_LATER,
    *(f"tile.{name}" for name in c_backend.NAMES),
    *(f"typical.{name}" for name in (*_BY_RESOURCES, *SLOTS)),
)
TIMES = (*(f"time.{name}" for name in SLOTS), "least.compute", "least.memory")
"""Nanoseconds: of each kind of work, were each unit to take a cycle; and the two bounds on the whole schedule."""

NAMES = tuple(dict.fromkeys((*FIRST, *_PROGRAM, *TIMES)))
MODELLED = (*_PROGRAM, *TIMES)
"""What a model reads. Only `TIMES` depend on the machine's resources, and none of them grows with a resource."""

_TYPICAL = {
    "cpu": {
        "cores": 2, "clock_ghz": 3.0, "l1_bytes": 2**15, "l2_bytes": 2**19, "l3_bytes": 2**25, "memory_gb_per_s": 30,
    },
    "gpu": {
        "cores": 80, "clock_ghz": 1.5, "vector_registers": 255, "flops_per_cycle": 128, "l1_bytes": 96 << 10,
        "l2_bytes": 6 << 20, "memory_gb_per_s": 900, "threads_per_core": 2048, "blocks_per_core": 32,
        "registers_per_core": 1 << 16, "shared_unit_bytes": 256, "shared_reserved_bytes": 0,
    },
}  # fmt: skip
"""The resources on which the `typical.` columns describe a program, whatever the machine has."""


def extract(nests: Nests, machine: Machine, names: Sequence[str] = NAMES) -> Float[Array, "column S N"]:
    """These columns. Those that belong to the other kind of machine are 0."""
    kind = "gpu" if "threads_per_core" in machine else "cpu"
    module = gpu if kind == "gpu" else cpu
    body = Body(nests, machine["cache_line_bytes"], module.COMPILER_UNROLLS)
    longest = jnp.where(nests.mask, body.iterations, 0.0).max(0)
    found = _common(body) | {"gpu": kind == "gpu", "share": PER * body.iterations / longest[None]}
    if not set(names) <= set(MODELLED):
        quantities, work, trips = _described(body, machine, module.describe)
        found |= quantities | {f"{kind}.{name}": PER * value / trips for name, value in work.items()}
        found |= {"clock_ghz": machine["clock_ghz"], "turns": PER * trips}
    if not set(names) <= set(FIRST):
        found = _modelled(body, machine, kind) | found
    columns = [
        jnp.broadcast_to(jnp.asarray(found.get(name, 0.0), jnp.float32), body.iterations.shape) for name in names
    ]
    return jnp.log1p(jnp.clip(gradient_stored(jnp.stack(columns)), 0.0, LARGEST)) / math.log(2)


def _described(body: Body, machine: Machine, describe: Any) -> tuple[dict[str, Any], dict[str, Any], Array]:
    """Each store's quantities, its work by kind, and its trips on this machine."""
    quantities, work = describe(body, machine)
    trips = body.iterations / machine["cores"] / (WARP if describe is gpu.describe else 1)
    if describe is gpu.describe:
        real, longest = jnp.float32(body.nests.mask), jnp.where(body.nests.mask, trips, 0.0).max(0)
        quantities |= {f"whole.{name}": PER * (work[name] * real).sum(0) / longest for name in _OVERLAPPING}
    return quantities, work, trips


def _modelled(body: Body, machine: Machine, kind: str) -> dict[str, Any]:
    describe = gpu.describe if kind == "gpu" else c_backend.describe if C_BACKEND in machine else cpu.describe
    machine, width, tables = {**machine, "rivals": 2.0}, machine["vector_bytes"], body.nests.tables
    typical: dict[str, Any] = {name: jnp.float32(value) for name, value in _TYPICAL[kind].items()}
    typical = {"vector_registers": jnp.where(width > 32, 32.0, 16.0), "flops_per_cycle": width} | typical
    quantities, usual, trips = _described(body, machine | typical, describe)
    work = describe(body, machine)[1]
    found = {("typical." * (name in _BY_RESOURCES)) + name: value for name, value in quantities.items()}
    for slot, name in zip(SLOTS, KINDS[kind]):
        found |= {f"typical.{slot}": PER * usual[name] / trips, f"time.{slot}": work[name] / machine["clock_ghz"]}
    return found | {
        "c_backend": C_BACKEND in machine,
        "width": width,
        "least.compute": tables.flops / (machine["cores"] * machine["clock_ghz"] * machine["flops_per_cycle"]),
        "least.memory": tables.compulsory_bytes / machine["memory_gb_per_s"],
    }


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
        "loads": body.loads.sum(1),
        "temporary": nests.tables.temporary,
        "root": nests.at_root,
        "reduced": power(body.total(jnp.float32(body.reduces))),
        "inner_reduced": power(body.total(body.nth(jnp.float32(body.reduces), 0))),
        "index_adds": nests.count("int_add", "guard_add"),
        "index_multiplies": nests.count("int_mul", "guard_mul"),
        "index_divisions": nests.count("int_div", "target_div", "guard_div"),
        "comparisons": nests.count("int_cmp", "float_cmp", "float_minmax"),
        "calls": nests.count("float_call", "float_div"),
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
