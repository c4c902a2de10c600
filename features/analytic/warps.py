"""What one warp's request to a buffer costs: its sectors in global memory, and its bank conflicts in shared memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from costmodel.features.analytic.body import Body, chunks, from_log, inner_sum, loop_sum, power_of_two_in, ramp
from costmodel.features.core.nests import WIDE_WARP, Machine, PerBuffer, PerStore
from costmodel.lowering.tabulation.walks import WARP
from costmodel.schedule.steps import THREADS

_BANKS = 32
_BANK_BYTES = 4
_LARGEST_STRIDE = 1e9
_L1_LINE_BYTES = 128.0
_WIDEST_LOAD_BYTES = 16
_LOOPS_OF_A_RUN = 3
"""A run of neighbouring elements is followed through this many loops."""


class WarpRequest(NamedTuple):
    """One warp's request to each buffer."""

    stride: PerBuffer  # the elements between neighbouring threads
    sectors: PerBuffer
    lines: PerBuffer  # of the first-level cache, which looks up one a cycle
    conflicts: PerBuffer  # the shared-memory transactions, over the fewest possible


def warp_request(body: Body, machine: Machine, threads: PerStore) -> WarpRequest:
    """Simulate a warp thread by thread where that is possible, and estimate elsewhere."""
    log_vector = body.log_reached(body.vector)
    stride = _thread_stride(body)
    simulated = is_simulated(body)

    addresses = _addresses(body, threads, 2 * WARP if WIDE_WARP in machine else WARP)
    estimated_sectors, lines = _sectors_and_lines(body, machine, threads, log_vector)
    return WarpRequest(
        stride=stride,
        sectors=jnp.where(simulated, _counted_sectors(body, addresses), estimated_sectors),
        lines=lines,
        conflicts=jnp.where(simulated, _counted_conflicts(body, addresses), _estimated_conflicts(body, stride)),
    )


def is_simulated(body: Body) -> Bool[Array, "S B N"]:
    """Which accesses are scalar, with each dimension's index a plain digit of the thread's number."""
    has_digits = (body.nests.tables.lane_step != 0).any(0)
    fills_shared = body.scope["shared"][:, :1]
    return has_digits & ~fills_shared & (body.log_reached(body.vector) == 0)


def warp_halves(body: Body, machine: Machine, threads: PerStore, sectors: PerBuffer) -> ArrayLike:
    """The factor from the `sectors` of 32 threads to those of a warp. A warp of 64 has 2, unless all fit in one."""
    if WIDE_WARP not in machine:
        return 1.0
    nests = body.nests
    lanes = nests.tables.lanes
    elements = lanes * from_log(body.log_reached(body.vector))
    has_second_half = ramp(threads / WARP - 1)[:, None] * ramp(lanes - WARP + 1)
    overflows_sector = ramp(2 * elements * nests.element / machine["cache_line_bytes"] - 1)
    return 1 + has_second_half * jnp.maximum(overflows_sector, ramp(sectors - 1))


def shared_loads_per_element(body: Body) -> PerBuffer:
    """The compiler merges a body's loads of neighbouring elements into a vector, if it can prove that to be aligned."""
    nests = body.nests
    tables = nests.tables
    extent_in_memory = body.unrolled[:, :, None] * body.strides * (tables.reach - 1)
    run = jnp.ones_like(body.distinct)
    for _ in range(_LOOPS_OF_A_RUN):
        continues_run = ramp(run[None] + 1 - body.strides)
        run = 1 + loop_sum(continues_run * extent_in_memory)

    # The address must stay aligned as the rolled loops and the threads move it.
    widest = _WIDEST_LOAD_BYTES / jnp.maximum(nests.element, 1.0)
    is_moved_by_loop = (body.rolled * jnp.float32(~nests.outer))[:, :, None] * body.uses > 0.5
    by_loops = jnp.where(is_moved_by_loop, _alignment(body.strides), widest[None]).min(0)
    is_moved_by_thread = (tables.lane_extent > 1.5) & (tables.lane_step != 0)
    by_threads = jnp.where(is_moved_by_thread, _alignment(tables.lane_step), widest[None]).min(0)
    width = jnp.minimum(widest, jnp.minimum(by_loops, by_threads))
    return chunks(run, width) / run


def _thread_stride(body: Body) -> PerBuffer:
    """The stride of the innermost loop that is bound to threads, or 0 if the whole warp asks for one element."""
    is_thread = jnp.float32(body.nests.is_kind(*THREADS))
    innermost = is_thread * ramp(1 - inner_sum(is_thread))
    stride = jnp.minimum(loop_sum(innermost[:, :, None] * body.strides), _LARGEST_STRIDE)
    return stride * ramp(body.nests.tables.lanes - 1)


def _sectors_and_lines(
    body: Body, machine: Machine, threads: PerStore, log_vector: PerBuffer
) -> tuple[PerBuffer, PerBuffer]:
    """The sectors and the lines of the box that a warp and its vector lanes span.

    A run that does not start on a boundary reaches into one more of each.
    """
    nests = body.nests
    elements = nests.tables.lanes * from_log(log_vector)
    footprint = body.footprint_of(jnp.unstack(nests.tables.warp), jnp.log2(elements))
    alignment = jnp.minimum(_alignment(footprint.run), _alignment(_row_length(body)))

    # Threads that fill a shared buffer take its elements in order, so they use all of a run before the next.
    fills_shared = body.scope["shared"][:, :1]
    runs = jnp.where(fills_shared, elements / footprint.run * jnp.float32(body.real), footprint.runs)

    def spanned(unit_bytes: ArrayLike) -> PerBuffer:
        aligned_bytes = jnp.minimum(alignment * nests.element, unit_bytes)
        units_of_run = 1 + (footprint.run * nests.element - aligned_bytes) / unit_bytes
        return jnp.minimum(runs * units_of_run, elements)

    sectors = spanned(machine["cache_line_bytes"])
    halves = warp_halves(body, machine, threads, sectors)
    return sectors * halves, spanned(_L1_LINE_BYTES) * halves


def _row_length(body: Body) -> PerBuffer:
    """The length of each buffer's last dimension that has more than one element."""
    length = jnp.ones(())
    for size in jnp.unstack(body.nests.tables.allocated):
        length = jnp.where(size > 1, size, length)
    return length


def _alignment(elements: Array) -> Array:
    """The greatest power of two that divides each count. It has no gradient."""
    return jnp.float32(power_of_two_in(_rounded(elements).clip(1, 2**30).astype(jnp.int32)))


def _estimated_conflicts(body: Body, stride: PerBuffer) -> PerBuffer:
    """A stride that holds a power of two leads to only that part of the banks."""
    nests = body.nests
    whole_stride = jnp.round(jax.lax.stop_gradient(stride)).astype(jnp.int32)
    spacing = jnp.minimum(jnp.float32(power_of_two_in(whole_stride)) * nests.element, _BANKS * _BANK_BYTES)
    return jnp.maximum(spacing / jnp.maximum(nests.element, _BANK_BYTES) * nests.tables.lanes / WARP, 1.0)


def _addresses(body: Body, threads: PerStore, width: int) -> Int[Array, "lane S B N"]:
    """The element that each thread asks for, in the middle warp of a thread block."""
    tables = body.nests.tables
    threads = _rounded(threads)[:, None]
    first_thread = width * jnp.floor(threads / (2 * width))
    lane = jnp.float32(jnp.arange(width)[:, None, None, None, None])
    thread = jnp.minimum(lane + first_thread[None, None], (threads - 1)[None, None])

    # Each dimension's digit is `thread // below % extent`. In floats, that vectorises.
    extent = _rounded(tables.lane_extent)[None]
    digit = jnp.floor((thread + 0.5) / _rounded(tables.lane_below)[None])
    digit -= extent * jnp.floor((digit + 0.5) / extent)
    stride = jnp.clip(_rounded(tables.lane_step), -2e9, 2e9).astype(jnp.int32)
    return (digit.astype(jnp.int32) * stride[None]).sum(1)


def _counted_sectors(body: Body, addresses: Int[Array, "lane S B N"]) -> PerBuffer:
    log_elements_per_sector = jnp.maximum(_whole_log2(body.cache_line) - _whole_log2(body.nests.element), 0)
    sectors = addresses >> log_elements_per_sector[None]
    return _is_first_to_ask(sectors).sum(0).astype(jnp.float32)


def _counted_conflicts(body: Body, addresses: Int[Array, "lane S B N"]) -> PerBuffer:
    """The different words in the busiest bank. Shared memory serves 32 threads at once, or 16 that take 8 bytes."""
    log_element = _whole_log2(body.nests.element)
    log_word = _whole_log2(_BANK_BYTES)
    log_words_per_element = jnp.maximum(log_element - log_word, 0)
    words = addresses[:WARP] >> jnp.maximum(log_word - log_element, 0)[None]

    bank_bits = (_BANKS >> log_words_per_element) - 1
    same_bank = ((words[:, None] ^ words[None]) & bank_bits[None, None]) == 0
    busiest = (same_bank & _is_first_to_ask(words)[None]).sum(1).max(0)
    return jnp.maximum(busiest / (1 << log_words_per_element), 1.0)


def _is_first_to_ask(addresses: Int[Array, "lane S B N"]) -> Bool[Array, "lane S B N"]:
    """Which threads ask for an address that no earlier thread of the warp asks for."""
    is_earlier = jnp.tri(len(addresses), k=-1, dtype=bool)[..., None, None, None]
    return ~((addresses[:, None] == addresses[None]) & is_earlier).any(1)


def _rounded(x: Array) -> Array:
    return jnp.round(jax.lax.stop_gradient(x))


def _whole_log2(x: ArrayLike) -> Array:
    return jnp.round(jnp.log2(jnp.maximum(jax.lax.stop_gradient(x), 1.0))).astype(jnp.int32)
