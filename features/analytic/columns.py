"""The `analytic` set: what sets a kernel's time, and TVM's columns cannot show. Every column is `log2(1 + x)`.

There are four groups of columns. The network reads those that describe the program alone. The analytic model prices the
times, which say how long each kind of work takes on the given machine. Others describe the program on that machine, and
a model that reads them need not obey the two laws. Those that start with `typical.` describe it on a fixed machine; the
networks of release 0.2.0 read them, but they add no accuracy.

Shares are scaled by 8 or 16, so that the logarithm resolves them, and the columns of the other kind of machine are 0. A
store's *body* is its vector lanes and the loops that the pragma or the compiler unrolls. Among the columns are:

- Placement: the `recomputation` under compute-at, allocations, guards, branches and packed weights.
- The body: its `code` size, what it reads and writes, for how long that stays in registers (`..._hoisted`), and its
  `registers`, `accumulators` and `spilled` values.
- Loops: the true depth of the marked loops. For the three innermost loops and the two innermost rolled ones, the
  extent, whether it reduces, what it indexes, and the true strides after layout rewrite.
- Lanes and cores: their number and use, contiguous, strided and broadcast reads, and `contested` cache lines.
- `l1_traffic` to `l3_traffic`: 16 times the bytes, in whole lines, that an iteration brings into that cache. A loop
  reuses data only if one of its iterations fits.
- On a GPU: occupancy, waves, barriers and cooperative fetches, and the sectors and bank `conflicts` of a request. These
  are counted in bytes, over a warp of the machine's width.
- `cpu.` and `gpu.`: the busiest core's work of each kind. Models of format version 1 read these.
- `tile.`: the lanes, accumulators, gathers and overrun of the register tile that the C back end makes.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from costmodel.features.analytic import c_backend, cpu, gpu, gpu_revision_1, nest_shape
from costmodel.features.analytic.body import Body, Unrolling
from costmodel.features.core.nests import C_BACKEND, LARGEST_COLUMN, Machine, Nests, float64_rate, gradient_stored, slog
from costmodel.lowering.tabulation.walks import WARP

REVISION = 2
"""Goes up when columns are corrected so far that a model which was fitted to the earlier ones would notice."""

WORK_TRIPS = 256.0
"""Columns of work count it for this many trips. A store's trips are the iterations that one core would run, were they
shared evenly; their own column is named `turns`."""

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
"""The kinds of work that have a column of their own, such as `cpu.load`."""
KINDS = {"cpu": (*WORK["cpu"], "conversion", "conflict", "latency", "call"), "gpu": WORK["gpu"]}
"""The kinds of work that the analytic model prices."""


def _slot_name(on_cpu: str, on_gpu: str | None) -> str:
    return on_cpu if on_gpu in (None, on_cpu) else f"{on_cpu}/{on_gpu}"


SLOTS = tuple(itertools.starmap(_slot_name, itertools.zip_longest(KINDS["cpu"], KINDS["gpu"])))
"""A CPU's n-th kind of work and a GPU's share a column, which is named after both."""

_OVERLAPPING_WORK = (
    "arithmetic", "dependency", "shared_load", "bank_conflict", "global_request", "l2_read", "l2_write", "memory",
    "memory_latency", "index", "barrier", "fetch_latency",
)  # fmt: skip
"""A GPU runs a kernel's stores side by side, so each row also gets the whole schedule's work of these kinds."""
_WHOLE_SCHEDULE = tuple(f"whole.{name}" for name in _OVERLAPPING_WORK)

_QUANTITIES = (
    "gpu", "clock_ghz", "turns", "iterations", "share", "flops", "multiply_adds", "element_bytes", "integer",
    "reduction", "guards", "branches", "scalarised", "recomputation", "allocated_bytes", "outer_iterations", "unrolled",
    "unrolled_reduction", "vector_depth", "parallel_depth", "written_in_body", "read_in_body", "written_hoisted",
    "read_hoisted", "packed", *nest_shape.LOOP_NAMES,
    "tasks", "core_use", "lanes", "lane_use", "lane_remainder", "vectorised", "automatic", "lane_rolled", "lanes_4",
    "lanes_8", "lanes_16", "lanes_32", "lanes_64", "contested", "written_stride", "read_stride", "contiguous_reads",
    "strided_reads", "broadcast_reads", "registers", "accumulators", "spilled", "code", "l1_traffic", "l2_traffic",
    "l3_traffic", "threads", "virtual_threads", "shared_bytes", "resident_blocks", "occupancy", "waves", "tail_use",
    "written_sectors", "read_sectors", "read_lanes", "conflicts", "runs", "barriers", "auto_unroll",
    "fetch_rounds", "fetch_use",
)  # fmt: skip
_ON_GIVEN_MACHINE = (
    *_QUANTITIES,
    *_WHOLE_SCHEDULE,
    *(f"{kind}.{name}" for kind, names in WORK.items() for name in names),
)
"""The columns that one analysis on the given machine yields."""

_RESOURCE_QUANTITIES = (
    "core_use", "contested", "registers", "spilled", "l1_traffic", "l2_traffic", "l3_traffic", "resident_blocks",
    "occupancy", "waves", "tail_use", *_WHOLE_SCHEDULE,
)  # fmt: skip
"""The quantities that depend on the machine's resources."""
_OF_PROGRAM = (
    *(name for name in _QUANTITIES if name not in (*_RESOURCE_QUANTITIES, "clock_ghz", "turns")),
    "c_backend", "width", "loads", "temporary", "root", "reduced", "inner_reduced", "index_adds", "index_multiplies",
    "index_divisions", "comparisons", "calls", "marked", "marked_length", "odd_lanes", "pragma", "inner_length",
    "outer_lanes", "outer_gathers", "task_bytes", "written_bytes", "read_bytes",
    *(f"tile.{name}" for name in c_backend.NAMES),
)  # fmt: skip
_ON_TYPICAL_MACHINE = tuple(f"typical.{name}" for name in (*_RESOURCE_QUANTITIES, *SLOTS))
TIMES = (*(f"time.{name}" for name in SLOTS), "least.compute", "least.memory")
"""Nanoseconds: of each kind of work, were each unit to take a cycle; and the two bounds on the whole schedule."""

MODELLED = (*_OF_PROGRAM, *TIMES)
"""What a model reads. Only `TIMES` depend on the machine's resources, and none of them grows with a resource."""
MODELLED_WITH_TYPICAL = (*_OF_PROGRAM, *_ON_TYPICAL_MACHINE, *TIMES)
"""What a model of release 0.2.0 reads."""
NAMES = tuple(dict.fromkeys((*_ON_GIVEN_MACHINE, *MODELLED_WITH_TYPICAL)))

_TYPICAL_CPU = {
    "cores": 2, "clock_ghz": 3.0, "l1_bytes": 32 << 10, "l2_bytes": 512 << 10, "l3_bytes": 32 << 20,
    "memory_gb_per_s": 30,
}  # fmt: skip
_TYPICAL_GPU = {
    "cores": 80, "clock_ghz": 1.5, "vector_registers": 255, "flops_per_cycle": 128, "l1_bytes": 96 << 10,
    "l2_bytes": 6 << 20, "memory_gb_per_s": 900, "threads_per_core": 2048, "blocks_per_core": 32,
    "registers_per_core": 1 << 16, "shared_unit_bytes": 256, "shared_reserved_bytes": 0, "float64_rate": 0.5,
    "compute_capability": 70,
}  # fmt: skip
_RIVALS = 2.0
"""The cores that contest a cache line. It is fixed, so that more cores never cost."""

Columns = dict[str, ArrayLike]
Describe = Callable[[Body, Machine], tuple[dict[str, Array], dict[str, Array]]]
"""An analysis of stores, which gives their quantities and their work as a `StoreAnalysis` holds them."""


class _Processor(NamedTuple):
    """What differs between the analysis of a CPU and that of a GPU."""

    kind: str
    describe: Describe
    unrolling: Unrolling
    threads_per_instruction: int
    overlapping_work: tuple[str, ...]
    typical: dict[str, float]
    """The resources on which the `typical.` columns describe a program, whatever the given machine has."""


_CPU = _Processor("cpu", cpu.describe, cpu.UNROLLING, 1, (), _TYPICAL_CPU)
_GPU = _Processor("gpu", gpu.describe, gpu.UNROLLING, WARP, _OVERLAPPING_WORK, _TYPICAL_GPU)
_GPU_BY_REVISION = {
    1: _GPU._replace(describe=gpu_revision_1.describe, unrolling=gpu_revision_1.UNROLLING),
    REVISION: _GPU,
}


class _Analysed(NamedTuple):
    """Each store on one machine."""

    quantities: dict[str, Array]
    work: dict[str, Array]
    trips: Array


def extract(
    nests: Nests, machine: Machine, names: Sequence[str] = NAMES, revision: int = REVISION
) -> Float[Array, "column S N"]:
    """The named columns. Those that belong to the other kind of machine are 0."""
    processor = _GPU_BY_REVISION[revision] if "threads_per_core" in machine else _CPU
    body = Body(nests, machine["cache_line_bytes"], processor.unrolling)
    most_iterations = jnp.where(nests.mask, body.iterations, 0.0).max(0)
    columns: Columns = {
        **nest_shape.describe(body),
        "gpu": processor.kind == "gpu",
        "share": WORK_TRIPS * body.iterations / most_iterations[None],
    }
    # Each analysis is slow to trace, so we leave out those that no named column needs.
    if not set(names) <= set(_ON_GIVEN_MACHINE):
        columns |= _modelled_columns(body, machine, processor)
    if set(names) & set(_ON_TYPICAL_MACHINE):
        columns |= _typical_columns(body, machine, processor)
    if not set(names) <= set(MODELLED_WITH_TYPICAL):
        columns |= _given_machine_columns(body, machine, processor)

    shape = body.iterations.shape
    values = jnp.stack([jnp.broadcast_to(jnp.asarray(columns.get(name, 0.0), jnp.float32), shape) for name in names])
    return slog(jnp.clip(gradient_stored(values), 0.0, LARGEST_COLUMN))


def _analysed(body: Body, machine: Machine, processor: _Processor) -> _Analysed:
    quantities, work = processor.describe(body, machine)
    trips = body.iterations / machine["cores"] / processor.threads_per_instruction
    most_trips = jnp.where(body.nests.mask, trips, 0.0).max(0)
    for name in processor.overlapping_work:
        whole = (work[name] * jnp.float32(body.nests.mask)).sum(0)
        quantities[f"whole.{name}"] = WORK_TRIPS * whole / most_trips
    return _Analysed(quantities, work, trips)


def _given_machine_columns(body: Body, machine: Machine, processor: _Processor) -> Columns:
    quantities, work, trips = _analysed(body, machine, processor)
    return {
        **quantities,
        **{f"{processor.kind}.{name}": WORK_TRIPS * amount / trips for name, amount in work.items()},
        "clock_ghz": machine["clock_ghz"],
        "turns": WORK_TRIPS * trips,
    }


def _for_its_back_end(processor: _Processor, machine: Machine) -> _Processor:
    if C_BACKEND in machine:
        return processor._replace(describe=c_backend.describe)
    return processor


def _modelled_columns(body: Body, machine: Machine, processor: _Processor) -> Columns:
    """The program, and its times on the given machine."""
    quantities, work = _for_its_back_end(processor, machine).describe(body, {**machine, "rivals": _RIVALS})
    columns: Columns = {name: quantities[name] for name in _OF_PROGRAM if name in quantities}
    columns |= {"c_backend": C_BACKEND in machine, "width": machine["vector_bytes"]}
    for slot, name in zip(SLOTS, KINDS[processor.kind]):
        columns[f"time.{slot}"] = work[name] / machine["clock_ghz"]
    return columns | _bounds(body.nests, machine)


def _typical_columns(body: Body, machine: Machine, processor: _Processor) -> Columns:
    typical_machine = {**_typical_machine(machine, processor), "rivals": _RIVALS}
    quantities, work, trips = _analysed(body, typical_machine, _for_its_back_end(processor, machine))
    columns: Columns = {f"typical.{name}": quantities[name] for name in _RESOURCE_QUANTITIES if name in quantities}
    for slot, name in zip(SLOTS, KINDS[processor.kind]):
        columns[f"typical.{slot}"] = WORK_TRIPS * work[name] / trips
    return columns


def _typical_machine(machine: Machine, processor: _Processor) -> Machine:
    """The typical resources, with the given machine's vector width and cache line.

    A CPU's registers and peak rate are those that come with its vector width.
    """
    width = machine["vector_bytes"]
    return {
        **machine,
        "vector_registers": jnp.where(width > 32, 32.0, 16.0),
        "flops_per_cycle": width,
        **{name: jnp.float32(value) for name, value in processor.typical.items()},
    }


def _bounds(nests: Nests, machine: Machine) -> Columns:
    """The nanoseconds of the graph's operations at the peak rate, and of its inputs and outputs at the bandwidth."""
    tables = nests.tables
    peak = machine["cores"] * machine["clock_ghz"] * machine["flops_per_cycle"]
    float32_flops = tables.flops - tables.float64_flops
    return {
        "least.compute": float32_flops / peak + tables.float64_flops / (peak * float64_rate(machine)),
        "least.memory": tables.compulsory_bytes / machine["memory_gb_per_s"],
    }
