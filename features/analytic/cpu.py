"""The analysis of a store on a CPU, as LLVM builds it: its instructions, registers, cache traffic and cores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from costmodel.features.analytic.body import Body, StoreAnalysis, Unrolling, chunks, from_log, inner_sum, loop_sum, ramp
from costmodel.features.core.nests import Machine, PerBuffer, PerLoop, PerStore, cycles_per_byte, product
from costmodel.schedule.steps import Annotation

UNROLLING = Unrolling(statements=32)

_ACCUMULATORS_TO_HIDE_LATENCY = 8.0
"""This many independent accumulators keep the arithmetic units busy."""
_SCRATCH_REGISTERS = 2
_MOST_SCALARS = 32.0
"""The compiler replaces a tile of up to this many elements by scalars."""
_ACCESSES_LEFT = 0.1
"""The part of the accesses to such a tile that still go to memory."""
_LARGEST_STACK_BYTES = 1024.0
"""A larger temporary comes from the heap."""
_L2_PARTS = 4.0
"""A contiguous run that has left one such part of the second-level cache costs a wait before prefetching starts."""
_LARGEST_STRIDE = 1e9
_PAGE_BYTES = 4096.0


class _Threading(NamedTuple):
    """How a store's iterations are shared among the cores."""

    tasks: PerStore  # the iterations of the parallel loops
    share: PerStore  # of all iterations, the part that the busiest core runs
    launches: PerStore  # how often a parallel region starts
    contested: PerStore  # of the written cache lines, the part that several cores write


class _Lanes(NamedTuple):
    """The loop that becomes vector lanes: the marked one or else, where the compiler can, an inner one."""

    marked: PerStore  # 1 if the schedule vectorises a loop
    automatic: PerStore  # 1 if the compiler does so without being asked
    rolled: PerStore  # 1 if that loop stays a loop. Once unrolled it misses the loop vectoriser, and packs less well
    length: PerStore  # the loop's extent
    width: PerStore  # the lanes of a vector register
    vectors: PerStore  # the registers that the loop fills
    moves: PerBuffer  # 1 if the loop moves through the buffer
    stride: PerBuffer
    strided: PerBuffer  # 1 if it moves with gaps

    @property
    def vectorised(self) -> PerStore:
        return self.marked + self.automatic

    @property
    def density(self) -> PerStore:
        """The instructions that one operation takes for each element."""
        return self.vectorised * self.vectors / self.length + (1 - self.vectorised)


class _RegisterUse(NamedTuple):
    """The registers of one body."""

    by_buffer: PerBuffer  # the registers that would hold all of a buffer's elements
    live: PerStore  # those that hold values across the rolled loops
    spilled: PerStore  # of those, the part that does not fit
    accumulators: PerStore


class _Traffic(NamedTuple):
    """The bytes that are brought into each level of cache, by all cores together."""

    l1: PerStore
    l2: PerStore
    l3: PerStore


def describe(body: Body, machine: Machine) -> StoreAnalysis:
    """The quantities that describe each store, and the busiest core's work of each kind."""
    threading = _threading(body, machine)
    lanes = _lanes(body, machine)
    registers = _register_use(body, machine, lanes)
    traffic = _Traffic(*(body.bytes_missed(machine[f"{level}_bytes"]) for level in _Traffic._fields))
    work = {
        **_arithmetic_work(body, machine, threading, lanes, registers),
        **_access_work(body, threading, lanes, registers),
        **_cache_work(body, machine, threading, traffic),
        **_overhead_work(body, machine, threading, lanes),
    }
    quantities = {
        **_lane_quantities(body, lanes),
        **_outer_loop_quantities(body, lanes),
        **_resource_quantities(body, machine, threading, registers, traffic),
    }
    return StoreAnalysis(quantities, work)


def conversions(body: Body) -> PerStore:
    """The conversions in one execution: the casts, and one for each buffer of 16-bit floats, which are widened."""
    nests = body.nests
    computes_floats = ramp(nests.count("float_add", "float_mul", "float_div", "float_minmax", "float_call"))
    return nests.count("int_cast", "float_cast") + computes_floats * jnp.float32(nests.element == 2).sum(1)


def _arithmetic(body: Body) -> PerStore:
    """The arithmetic instructions in one execution. A reduction has at least one."""
    nests = body.nests
    flops = nests.count("float_add", "float_mul", "float_cmp", "float_minmax")
    instructions = flops - body.multiply_adds + nests.count("select", "int_cast", "float_cast")
    return jnp.maximum(instructions, body.accumulates)


def _allocated_bytes(body: Body) -> PerBuffer:
    return body.nests.allocated * body.nests.element


def _threading(body: Body, machine: Machine) -> _Threading:
    """Cache lines are contested among `rivals` cores if the machine names a number, so that more cores never cost."""
    nests = body.nests
    parallel = nests.is_kind(Annotation.PARALLEL)
    tasks = body.product(parallel)
    has_tasks = ramp(tasks - 1)
    around_parallel = inner_sum(jnp.float32(parallel) * body.exists) * jnp.float32(~parallel) > 0

    # Cores that take turns within the written buffer share a cache line at each change of turn.
    rivals = machine.get("rivals", machine["cores"])
    period_bytes = jnp.maximum(nests.tables.period * nests.element[:, 0], 1.0)
    has_turns = ramp(_allocated_bytes(body)[:, 0] / period_bytes - 1)
    interleaved = has_tasks * ramp(rivals - 1) * has_turns * jnp.float32(nests.at_root)
    return _Threading(
        tasks=tasks,
        share=chunks(tasks, machine["cores"]) / tasks,
        launches=body.product(around_parallel) * has_tasks,
        contested=interleaved * jnp.minimum(2 * rivals * machine["cache_line_bytes"] / period_bytes, 1.0),
    )


def _in_registers(body: Body) -> PerBuffer:
    """The weight of a buffer's being a small tile of a tensor, which the compiler keeps in registers."""
    nests = body.nests
    whole_tensor = product(jnp.maximum(nests.tables.shape, 1.0))
    is_small = ramp(1 + jnp.log2(_MOST_SCALARS / nests.allocated))
    return is_small * ramp(whole_tensor - nests.allocated)


def _outer_lane_loop(body: Body) -> PerLoop:
    """A weight of 1 on the innermost rolled loop, if LLVM vectorises it once it has unrolled the loops inside."""
    loop = body.nth_innermost(body.rolled, 0)
    gaps = body.uses * ramp(body.strides - 1) * (1 - _in_registers(body))[None]
    suits = jnp.float32(~body.reduces) * (1 - ramp(gaps.sum(2))) * ramp(body.extent / 2 - 1)

    # A loop that other stages are computed at is not innermost if one of them has a further rolled loop.
    rolled_loops = (body.rolled * body.exists).sum(0)
    is_nested = ramp((jnp.float32(body.around_others) * body.exists).sum(0))
    holds_loop = ramp((rolled_loops * is_nested).max(0)[None] - rolled_loops)
    return loop * suits * (1 - jnp.float32(body.around_others) * holds_loop[None])


def _lanes(body: Body, machine: Machine) -> _Lanes:
    marked = ramp(body.log_lanes)
    outer = _outer_lane_loop(body)
    innermost = body.nth_innermost(jnp.ones_like(body.serial), 0)
    unmarked_loop = outer + (1 - ramp(outer.sum(0)))[None] * innermost
    loop = marked[None] * body.vector * body.exists + (1 - marked)[None] * unmarked_loop
    length = 1 + (loop * (body.extent - 1)).sum(0)
    width = machine["vector_bytes"] / jnp.maximum(body.nests.element.max(1), 1.0)

    moves = loop_sum(loop[:, :, None] * body.uses)
    stride = loop_sum(loop[:, :, None] * body.strides * jnp.float32(body.uses > 0))
    stride = jnp.minimum(stride, _LARGEST_STRIDE)
    # Each lane of an outer loop has its own copy of a tile in registers, so that tile's stride does not matter.
    private = _in_registers(body) * ((1 - marked) * outer.sum(0))[:, None]
    strided = moves * ramp(stride - 1) * (1 - private)

    # The compiler vectorises a contiguous spatial loop that is long enough, and half of those that have branches.
    contiguous = 1 - ramp(strided.sum(1))
    spatial = 1 - (loop * jnp.float32(body.reduces)).sum(0)
    vectorisable = contiguous * spatial * ramp(length / 2 - 1)
    return _Lanes(
        marked=marked,
        automatic=(1 - marked) * vectorisable * (1 - 0.5 * ramp(body.branches)),
        rolled=(loop * body.rolled).sum(0),
        length=length,
        width=width,
        vectors=chunks(length, width),
        moves=moves,
        stride=stride,
        strided=strided,
    )


def _register_use(body: Body, machine: Machine, lanes: _Lanes) -> _RegisterUse:
    in_vectors = lanes.vectorised[:, None] * (lanes.moves - lanes.strided)
    by_buffer = body.distinct * (1 + in_vectors * (lanes.vectors / lanes.length - 1)[:, None])
    stays_live = jnp.where(body.written[None], body.accumulates[:, None], ramp(body.log_hoisted))
    live = (by_buffer * stays_live).sum(1) + _SCRATCH_REGISTERS
    return _RegisterUse(
        by_buffer=by_buffer,
        live=live,
        spilled=ramp(1 - machine["vector_registers"] / live),
        accumulators=jnp.maximum(by_buffer[:, 0], 1.0),
    )


def _arithmetic_work(
    body: Body, machine: Machine, threading: _Threading, lanes: _Lanes, registers: _RegisterUse
) -> dict[str, Array]:
    nests = body.nests
    iterations = body.iterations * threading.share
    instructions = iterations * lanes.density  # for each operation of the store
    operations = iterations * _arithmetic(body)
    cycles_per_vector = machine["vector_bytes"] / machine["flops_per_cycle"]

    # An update waits for the one before it, unless enough other accumulators are updated in between.
    log_updates_in_a_row = body.log_hoisted[:, 0] + body.log_unrolled + body.log_lanes - body.log_distinct[:, 0]
    chained = body.accumulates * ramp(log_updates_in_a_row)
    exposed = ramp(1 - registers.accumulators / _ACCUMULATORS_TO_HIDE_LATENCY)
    return {
        "vector_arithmetic": operations * lanes.density * lanes.marked * cycles_per_vector,
        "automatic_arithmetic": operations * lanes.vectors / lanes.length * lanes.automatic * lanes.rolled,
        "unrolled_arithmetic": operations * lanes.automatic * (1 - lanes.rolled),
        "scalar_arithmetic": operations * (1 - lanes.vectorised),
        "dependency": instructions * chained * exposed / registers.accumulators,
        "division": instructions * nests.count("float_div"),
        "math_call": iterations * nests.count("float_call"),
        "conversion": instructions * conversions(body),
    }


def _access_work(body: Body, threading: _Threading, lanes: _Lanes, registers: _RegisterUse) -> dict[str, Array]:
    """The loads and stores. An element that is hoisted out of the rolled loops is loaded once, unless it spills."""
    unhoisted = from_log(-body.log_hoisted)
    reloaded = unhoisted + registers.spilled[:, None] * (1 - unhoisted)
    accesses = registers.by_buffer * (body.bodies * threading.share)[:, None] * reloaded
    accesses *= 1 - (1 - _ACCESSES_LEFT) * _in_registers(body)
    loads = accesses * body.loads
    stores = accesses[:, 0]
    lane_by_lane = lanes.marked[:, None] * lanes.strided
    return {
        "load": (loads * (1 - lane_by_lane)).sum(1),
        "gather": (loads * lane_by_lane).sum(1),
        "store": stores * (1 - lane_by_lane[:, 0]),
        "scatter": stores * lane_by_lane[:, 0],
        "spill": body.iterations * threading.share * lanes.density * registers.spilled,
        "false_sharing": stores * threading.contested,
    }


def _cache_work(body: Body, machine: Machine, threading: _Threading, traffic: _Traffic) -> dict[str, Array]:
    """The cache lines that come from each level, and the cycles that the bytes from memory take."""
    line = machine["cache_line_bytes"]
    share = threading.share
    allocated = _allocated_bytes(body)
    # A buffer that is larger than L2 is not there from the stage, or the run, before.
    cold_bytes = (body.footprint_bytes[0] * ramp(jnp.log2(1 + allocated / machine["l2_bytes"]))).sum(1)
    exceeds_l3 = ramp(allocated.sum(1) / machine["l3_bytes"])
    return {
        "l2": traffic.l1 * share / line,
        "l3": (traffic.l2 + cold_bytes) * share / line,
        "memory": traffic.l3 * cycles_per_byte(machine) * exceeds_l3,
        "conflict": body.bytes_missed_with_conflicts(machine["l1_bytes"]) * share / line,
        "latency": body.runs_missed(machine["l2_bytes"] / _L2_PARTS) * share,
    }


def _overhead_work(body: Body, machine: Machine, threading: _Threading, lanes: _Lanes) -> dict[str, Array]:
    nests = body.nests
    share = threading.share
    at_root = jnp.float32(nests.at_root)
    allocated = _allocated_bytes(body)
    on_heap = ramp(jnp.log2(1 + allocated[:, 0] / _LARGEST_STACK_BYTES) - 1)
    packed_at_run_time = jnp.float32(nests.tables.packed == 1)
    return {
        "branch": body.iterations * share * lanes.density * body.branches,
        "index": body.bodies * share * nests.count("int_div", "target_div"),
        "loop": body.rolled_trips(share),
        "launch": threading.launches * at_root,
        "allocation": body.outer_iterations * share * jnp.float32(nests.tables.temporary) * on_heap,
        "packing": (allocated * packed_at_run_time).sum(1) / machine["cache_line_bytes"],
        "call": at_root,
    }


def _lane_quantities(body: Body, lanes: _Lanes) -> dict[str, Array]:
    unmarked = 1 - lanes.marked
    whole_length = jnp.int32(jnp.round(lanes.length.clip(max=1e6)))
    powers_of_two = jax.lax.stop_gradient(jnp.float32(jax.lax.population_count(whole_length)))  # that it is split into
    padded_length = lanes.vectors * lanes.width
    statements = from_log(body.log_unrolled) * (1 + lanes.marked * (lanes.vectors - 1))
    quantities = {
        "marked": lanes.marked,
        "marked_length": lanes.marked * lanes.length,
        "odd_lanes": lanes.marked * (powers_of_two - 1),
        "inner_length": unmarked * lanes.length,
        "lanes": lanes.length,
        "lane_use": 8 * lanes.length / padded_length,
        "lane_remainder": padded_length - lanes.length,
        "vectorised": lanes.vectorised,
        "automatic": lanes.automatic,
        "lane_rolled": lanes.rolled,
        "written_stride": lanes.stride[:, 0] * lanes.moves[:, 0],
        "read_stride": (lanes.stride * lanes.moves * body.read).max(1),
        "contiguous_reads": ((lanes.moves - lanes.strided) * body.read).sum(1),
        "strided_reads": (lanes.strided * body.read).sum(1),
        "broadcast_reads": ((1 - lanes.moves) * body.read).sum(1),
        "pragma": body.nests.tables.auto_unroll,
        "code": statements * (_arithmetic(body) + 1 + body.branches),
    }
    for length in (4, 8, 16, 32, 64):
        nearness = ramp(1 - jnp.abs(jnp.log2(lanes.length / length)))
        quantities[f"lanes_{length}"] = 3 * nearness * unmarked
    return quantities


def _outer_loop_quantities(body: Body, lanes: _Lanes) -> dict[str, Array]:
    """Where LLVM unrolls the innermost loop, it tries to vectorise the next one out, with gathers if need be."""
    innermost_unrolled = (1 - lanes.marked) * (1 - lanes.rolled)
    loop = body.nth_innermost(body.rolled, 0) * (1 - jnp.float32(body.reduces)) * innermost_unrolled[None]
    extent = (loop * body.extent).sum(0)
    strided_buffers = (loop * (body.uses * ramp(body.strides - 1)).sum(2)).sum(0)
    return {
        "outer_lanes": extent,
        "outer_gathers": strided_buffers * ramp(extent / 2 - 1) * from_log(body.log_unrolled),
    }


def _resource_quantities(
    body: Body, machine: Machine, threading: _Threading, registers: _RegisterUse, traffic: _Traffic
) -> dict[str, Array]:
    """The use of cores, registers and caches. Shares are scaled by 8 or 16, so that a logarithm resolves them."""
    whole_footprint = body.footprint_bytes[0]
    return {
        "tasks": threading.tasks,
        "core_use": 8 / (threading.share * machine["cores"]),
        "contested": 16 * threading.contested,
        "task_bytes": jnp.minimum(whole_footprint[:, 0] / threading.tasks, _PAGE_BYTES),
        "written_bytes": whole_footprint[:, 0],
        "read_bytes": (whole_footprint * body.read).sum(1),
        "registers": registers.live,
        "accumulators": registers.accumulators * body.accumulates,
        "spilled": 8 * registers.spilled,
        "l1_traffic": 16 * traffic.l1 / body.iterations,
        "l2_traffic": 16 * traffic.l2 / body.iterations,
        "l3_traffic": 16 * traffic.l3 / body.iterations,
    }
