"""The analysis of a store on a GPU: its occupancy, waves, coalescing, shared memory and registers.

A core is a multiprocessor, and work is counted in instructions of a whole warp. Each kind of work is scaled by the rate
of the unit that does it, so that one price serves every GPU. Otherwise a price that was fitted on one GPU would be
several times too high or too low on the next.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from costmodel.features.analytic.body import Body, StoreAnalysis, Unrolling, chunks, from_log, ramp
from costmodel.features.analytic.warps import WarpRequest, shared_loads_per_element, warp_request
from costmodel.features.core.nests import Machine, PerBuffer, PerStore, cycles_per_byte, float64_rate
from costmodel.lowering.tabulation.walks import WARP
from costmodel.schedule.steps import THREAD_BLOCKS

UNROLLING = Unrolling(statements=256)

_SCHEDULERS = 4
"""A core has this many, each with a register file of its own."""
_REGISTER_UNIT = 256.0
"""A warp is given its registers in multiples of this."""
_BASE_REGISTERS = 24.0
"""The registers of a thread that holds no tile."""
_MOST_REGISTERS = 255.0
"""Occupancy assumes that a thread takes up to this many on any machine, so that a higher limit never costs."""
_REFETCHED_SHARE = 0.25
"""Of the repeated requests to buffers that are far larger than L2, the part that goes to memory."""
_VOLTA = 70
_LATENCY_OF_OTHERS = 2.0
"""On NVIDIA's GPUs before Volta and on AMD's, a result takes about this many times as many cycles to arrive."""
_BYTES_PER_CYCLE = 7.35
"""The bytes that a V100's memory delivers in a cycle, for each core. On a busy V100, a sector of L2 so counts as 1."""
_LEAST_L2_WORK = 0.25
"""What a sector counts as if no other core is using L2."""
_DISPATCHED_CORES = 80.0
"""Thread blocks start one after another, however many cores there are. This many, a V100's cores, count as 1."""


class Occupancy(NamedTuple):
    """How the thread blocks of a store's kernel fill the GPU."""

    threads: PerStore  # of a thread block
    warps: PerStore  # of a thread block
    thread_blocks: PerStore
    queued: PerStore  # the thread blocks of the busiest core
    resident: PerStore  # the thread blocks that a core can hold at once
    local_words: PerStore  # the 32-bit words of a thread's local buffers
    registers: PerStore  # of a thread
    spilled: PerStore  # of the registers that a thread wants, the part that it cannot have

    @property
    def concurrent(self) -> PerStore:
        """The thread blocks that the busiest core runs at once."""
        return jnp.minimum(self.resident, self.queued)

    @property
    def active_warps(self) -> PerStore:
        return self.concurrent * self.warps


class Instructions(NamedTuple):
    """What the warps of the busiest core execute."""

    useful: PerStore  # of the iterations that fill a shared buffer, the part that its guard lets through
    share: PerStore  # the warps' executions of the store, for each of its iterations
    executions: PerStore
    requests: PerBuffer
    run: PerBuffer  # the neighbouring elements in one body
    shared_loads: PerBuffer  # of single elements or of vectors
    fetches: PerStore  # how often a thread block fills a shared buffer
    fetch_rounds: PerStore  # the loads, one after another, that a thread makes to fill it


class _MemoryTraffic(NamedTuple):
    """The bytes that all cores ask of L2, and those that L2 asks of memory."""

    l2: PerStore
    memory: PerStore


def describe(body: Body, machine: Machine) -> StoreAnalysis:
    """The quantities that describe each store, and the busiest core's work of each kind."""
    occupancy = occupancy_of(body, machine)
    instructions = instructions_of(body, machine, occupancy)
    request = warp_request(body, machine, occupancy.threads)
    return analysis_of(body, machine, occupancy, instructions, request)


def analysis_of(
    body: Body, machine: Machine, occupancy: Occupancy, instructions: Instructions, request: WarpRequest
) -> StoreAnalysis:
    """The quantities and the work that follow from a kernel's occupancy, its instructions and their requests."""
    traffic = _memory_traffic(body, machine, occupancy, instructions, request)
    work = {
        **_arithmetic_work(body, machine, occupancy, instructions),
        **_on_chip_work(body, machine, occupancy, instructions, request),
        **_global_memory_work(body, machine, occupancy, instructions, request, traffic),
        **_overhead_work(body, machine, occupancy, instructions),
    }
    quantities = {
        **_occupancy_quantities(body, machine, occupancy),
        **_access_quantities(body, instructions, request, traffic),
    }
    return StoreAnalysis(quantities, work)


def resident_blocks(machine: Machine, warps: Array, registers: Array, shared_bytes: Array) -> Array:
    """The thread blocks that a core holds at once, if each has so many warps, registers a thread and shared bytes."""
    warp_size = _warp_size(machine)
    by_threads = jnp.minimum(machine["threads_per_core"] / (warps * warp_size), machine["blocks_per_core"])

    warp_registers = _rounded_up(registers * warp_size, _REGISTER_UNIT)
    by_registers = _rounded_down(machine["registers_per_core"] / warp_registers, _SCHEDULERS) / warps

    allocated = _rounded_up(shared_bytes + machine["shared_reserved_bytes"], machine["shared_unit_bytes"])
    by_shared_memory = machine["l1_bytes"] / jnp.maximum(allocated, 1.0)

    fitting = jnp.maximum(jnp.minimum(by_threads, jnp.minimum(by_shared_memory, by_registers)), 1.0)
    return _with_slope_of(fitting, jnp.floor(fitting * (1 + 1e-5)))


def _with_slope_of(unrounded: Array, rounded: Array) -> Array:
    return unrounded + jax.lax.stop_gradient(rounded - unrounded)


def _rounded_up(x: Array, unit: ArrayLike) -> Array:
    return _with_slope_of(x, jnp.ceil(x / unit * (1 - 1e-6)) * unit)


def _rounded_down(x: Array, unit: ArrayLike) -> Array:
    return _with_slope_of(x, jnp.floor(x / unit * (1 + 1e-6)) * unit)


def _warp_size(machine: Machine) -> Array:
    return machine["vector_bytes"] / 4


def _passes(machine: Machine) -> Array:
    """The passes that a warp takes through a unit that serves 32 threads at once."""
    return _warp_size(machine) / WARP


def cycles_per_instruction(machine: Machine) -> Array:
    """The cycles that a warp's multiply-add takes at the peak rate."""
    return 2 * _warp_size(machine) / machine["flops_per_cycle"]


def arithmetic_of(body: Body) -> PerStore:
    """The arithmetic instructions in one execution. A reduction has at least one."""
    flops = body.nests.count("float_add", "float_mul", "float_cmp", "float_minmax", "select")
    return jnp.maximum(flops - body.multiply_adds, body.accumulates)


def occupancy_of(body: Body, machine: Machine) -> Occupancy:
    """How each store's kernel fills the GPU."""
    usage = body.nests.usage
    threads = jnp.maximum(usage.threads, 1.0)
    warps = chunks(threads, _warp_size(machine))
    thread_blocks = body.product(body.nests.is_kind(*THREAD_BLOCKS))

    # A thread holds a square tile of accumulators, and one row and one column of operands.
    local_words = jnp.maximum(usage.local_bytes / 4, 1.0)
    wanted = _BASE_REGISTERS + local_words + 2 * jnp.sqrt(local_words)
    allowed = jnp.minimum(machine["vector_registers"], machine["registers_per_core"] / (warps * _warp_size(machine)))
    return Occupancy(
        threads=threads,
        warps=warps,
        thread_blocks=thread_blocks,
        queued=chunks(thread_blocks, machine["cores"]),
        resident=resident_blocks(machine, warps, jnp.minimum(wanted, _MOST_REGISTERS), usage.shared_bytes),
        local_words=local_words,
        registers=jnp.minimum(wanted, allowed),
        spilled=jnp.maximum(wanted - allowed, 0.0) / wanted,
    )


def instructions_of(body: Body, machine: Machine, occupancy: Occupancy) -> Instructions:
    """What the busiest core executes for each store."""
    nests = body.nests
    outer = body.outer_iterations
    fills_shared = body.scope["shared"][:, 0]

    # Threads past the end of a shared buffer skip its store, but at least one warp runs it.
    within_buffer = jnp.minimum(outer * nests.allocated[:, 0] / body.iterations, 1.0)
    one_warp = jnp.minimum(outer * _warp_size(machine) / body.iterations, 1.0)
    useful = jnp.maximum(jnp.where(fills_shared, within_buffer, 1.0), one_warp)
    share = useful * occupancy.queued / occupancy.thread_blocks * occupancy.warps / occupancy.threads

    requests_per_element = from_log(-body.log_hoisted - body.log_reached(body.vector))
    accesses = jnp.where(body.written[None], 1.0, body.loads)
    requests = body.distinct * requests_per_element * (body.bodies * share)[:, None] * accesses
    contiguous_loops = body.unrolled[:, :, None] * ramp(2 - body.strides)
    return Instructions(
        useful=useful,
        share=share,
        executions=body.iterations * share,
        requests=requests,
        run=1 + (contiguous_loops * (from_log(body.log_reach) - 1)).max(0),
        shared_loads=requests * body.read * body.in_scope("shared") * shared_loads_per_element(body),
        fetches=body.product(nests.outer & body.serial) * jnp.float32(fills_shared),
        fetch_rounds=body.iterations / (outer * occupancy.threads) * from_log(-body.log_lanes),
    )


def _memory_traffic(
    body: Body, machine: Machine, occupancy: Occupancy, instructions: Instructions, request: WarpRequest
) -> _MemoryTraffic:
    """Each byte comes from memory once, and some come again if the buffers do not fit in L2."""
    nests = body.nests
    is_global = body.in_scope("global")
    sectors = (instructions.requests * is_global * request.sectors).sum(1)
    if_all_were_busy = sectors * machine["cache_line_bytes"] * machine["cores"]
    asked = if_all_were_busy * occupancy.thread_blocks / (occupancy.queued * machine["cores"])

    compulsory = jnp.minimum(nests.allocated * nests.element * is_global, body.footprint_bytes[0]).sum(1)
    beyond_l2 = ramp(1 - machine["l2_bytes"] / (1 + compulsory))
    refetched = jnp.maximum(asked - compulsory, 0.0) * beyond_l2 * _REFETCHED_SHARE
    return _MemoryTraffic(l2=if_all_were_busy, memory=compulsory + refetched)


def _arithmetic_work(
    body: Body, machine: Machine, occupancy: Occupancy, instructions: Instructions
) -> dict[str, Array]:
    nests = body.nests
    arithmetic = instructions.executions * arithmetic_of(body)

    # Arithmetic on 64-bit integers takes two instructions. That on float64 has units of its own, which can be few.
    words = nests.element.max(1).clip(min=4) / 4
    slowdown = jnp.where(nests.tables.float64, 1 / float64_rate(machine), words)
    call_slowdown = jnp.maximum(slowdown / 2, 1.0)

    # While a warp waits for a result, other warps and its own other accumulators keep the core busy.
    latency = jnp.where(machine["compute_capability"] >= _VOLTA, 1.0, _LATENCY_OF_OTHERS)
    results = (arithmetic / 2 + instructions.shared_loads.sum(1)) * _passes(machine) * latency
    independent = occupancy.active_warps * jnp.sqrt(body.distinct[:, 0] + 1e-3)
    return {
        "arithmetic": arithmetic * cycles_per_instruction(machine) * slowdown,
        "math_call": instructions.executions * nests.count("float_call", "float_div") * call_slowdown,
        "dependency": results / independent,
    }


def _on_chip_work(
    body: Body, machine: Machine, occupancy: Occupancy, instructions: Instructions, request: WarpRequest
) -> dict[str, Array]:
    """The accesses to shared memory, and to local buffers that cannot stay in registers."""
    requests = instructions.requests * body.in_scope("shared")
    stores = requests[:, 0]
    loads = instructions.shared_loads

    # A load takes a transaction for each word in the busiest bank, and at least one for every 32 words in all.
    transactions = jnp.maximum(loads * request.conflicts, requests * body.read * body.nests.tables.lanes / WARP)
    conflicts = (transactions - loads).sum(1) + stores * (request.conflicts[:, 0] - 1)

    # Registers cannot be indexed, so a large local buffer that a rolled loop moves through lies in memory.
    indexed_buffers = ramp(body.log_reached(body.rolled) * body.in_scope("local")).sum(1)
    is_large = ramp(jnp.log2(occupancy.local_words) - 3)
    return {
        "shared_load": loads.sum(1) * _passes(machine),
        "shared_store": stores * _passes(machine),
        "bank_conflict": conflicts * _passes(machine),
        "spill": instructions.executions * occupancy.spilled * jnp.float32(body.scope["local"].any(1)),
        "indexed_local": instructions.executions * indexed_buffers * is_large,
    }


def _global_memory_work(
    body: Body,
    machine: Machine,
    occupancy: Occupancy,
    instructions: Instructions,
    request: WarpRequest,
    traffic: _MemoryTraffic,
) -> dict[str, Array]:
    requests = instructions.requests * body.in_scope("global")

    # All cores share L2, whose slices come with the channels to memory, so its bandwidth follows the memory's.
    busy_cores = occupancy.thread_blocks / occupancy.queued
    contention = jnp.maximum(busy_cores * cycles_per_byte(machine) * _BYTES_PER_CYCLE, _LEAST_L2_WORK)
    sectors = requests * request.sectors * contention[:, None]
    in_flight = occupancy.active_warps * jnp.sqrt(from_log(body.log_unrolled))
    return {
        "global_request": (requests * request.lines).sum(1),
        "l2_read": (sectors * jnp.float32(~body.written)[None]).sum(1),
        "l2_write": sectors[:, 0],
        "memory": traffic.memory * cycles_per_byte(machine),
        "memory_latency": requests.sum(1) / in_flight,
        "fetch_latency": instructions.fetch_rounds * instructions.fetches * occupancy.queued / occupancy.concurrent,
    }


def _overhead_work(body: Body, machine: Machine, occupancy: Occupancy, instructions: Instructions) -> dict[str, Array]:
    nests = body.nests
    at_root = jnp.float32(nests.at_root)
    has_global_buffer = jnp.float32((body.scope["global"] & body.real).any(1))
    divisions = instructions.executions * nests.count("int_div") * has_global_buffer
    return {
        "branch": instructions.executions * from_log(-body.log_lanes) * body.branches * _passes(machine),
        "index": divisions * 2 * cycles_per_instruction(machine),
        "loop": body.rolled_trips(instructions.share) * _passes(machine),
        "barrier": instructions.fetches * occupancy.queued * occupancy.warps / occupancy.concurrent,
        "block": occupancy.thread_blocks / _DISPATCHED_CORES * at_root,
        "launch": at_root,
    }


def _occupancy_quantities(body: Body, machine: Machine, occupancy: Occupancy) -> dict[str, Array]:
    """The use of the cores and the registers. Shares are scaled by 8 or 16, so that a logarithm resolves them."""
    warp_size = _warp_size(machine)
    wave = machine["cores"] * occupancy.resident
    waves = occupancy.thread_blocks / wave
    return {
        "tasks": occupancy.thread_blocks,
        "threads": occupancy.threads,
        "virtual_threads": body.product(body.virtual),
        "core_use": 8 * occupancy.thread_blocks / (occupancy.queued * machine["cores"]),
        "lane_use": 8 * occupancy.threads / (occupancy.warps * warp_size),
        "registers": occupancy.registers,
        "accumulators": occupancy.local_words,
        "spilled": 8 * occupancy.spilled,
        "shared_bytes": body.nests.usage.shared_bytes,
        "resident_blocks": occupancy.resident,
        "occupancy": 16 * occupancy.active_warps * warp_size / machine["threads_per_core"],
        "waves": waves,
        "tail_use": 8 * jnp.minimum(waves / chunks(occupancy.thread_blocks, wave), 1.0),
        "code": from_log(body.log_unrolled) * (arithmetic_of(body) + 1),
        "auto_unroll": body.nests.tables.auto_unroll,
    }


def _access_quantities(
    body: Body, instructions: Instructions, request: WarpRequest, traffic: _MemoryTraffic
) -> dict[str, Array]:
    is_shared = body.in_scope("shared")
    return {
        "lanes": from_log(body.log_lanes),
        "vectorised": ramp(body.log_lanes),
        "written_stride": request.stride[:, 0],
        "read_stride": (request.stride * body.read).max(1),
        "written_sectors": request.sectors[:, 0],
        "read_sectors": (request.sectors * body.read).sum(1),
        "read_lanes": (body.nests.tables.lanes * body.read).sum(1),
        "conflicts": (request.conflicts * is_shared * jnp.float32(body.real)).sum(1),
        "runs": (jnp.minimum(instructions.run, 8.0) * body.read).sum(1),
        "l2_traffic": 16 * traffic.l2 / body.iterations,
        "l3_traffic": 16 * traffic.memory / body.iterations,
        "barriers": instructions.fetches,
        "fetch_rounds": instructions.fetch_rounds * is_shared[:, 0],
        "fetch_use": 8 * instructions.useful,
    }
