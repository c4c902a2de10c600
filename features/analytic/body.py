"""What the analyses for CPUs and GPUs share: the unrolled body of each store, and its traffic through a cache.

Counts are held as base-2 logarithms, so that a product over some of the loops is a weighted sum. A yes or no is held as
a weight between 0 and 1, which is exact at integer knobs and has a slope between them.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from costmodel.features.core.nests import Nests, PerBuffer, PerLoop, PerLoopAndBuffer, PerStore
from costmodel.lowering.tabulation.tables import SCOPES
from costmodel.schedule.steps import THREADS, Annotation

_LARGEST_LOG = 60.0
_CACHE_WAY_BYTES = 4096
"""Addresses this far apart fall in the same set of a first-level cache."""
_JUST_OVER_ONE = 1.0001
"""With this, a body that exactly meets the unroll limit is within it, however its logarithm rounds."""
_UNROLL_STEEPNESS = 6
"""How fast a loop's weight of being unrolled falls, for each doubling past the limit."""


def from_log(log: Array) -> Array:
    """The count with this base-2 logarithm, kept within a range whose products are finite."""
    return jnp.exp2(jnp.clip(log, -_LARGEST_LOG, _LARGEST_LOG))


def ramp(x: ArrayLike) -> Array:
    """A soft test of `x > 0`: 0 up to 0, 1 from 1 on, and a slope between."""
    return jnp.clip(x, 0.0, 1.0)


def chunks(amount: Array, size: ArrayLike) -> Array:
    """`amount / size`, rounded up as the register program does: only at whole amounts, and with the unrounded slope."""
    unrounded = jnp.maximum(amount / size, 1.0)
    is_whole = jnp.abs(amount - jnp.round(amount)) < 1e-5 + 1e-6 * amount
    rounding = jnp.where(is_whole, jnp.ceil(unrounded * (1 - 2e-6)) - unrounded, 0.0)
    return unrounded + jax.lax.stop_gradient(rounding)


def inner_sum(values: Array) -> Array:
    """At each loop, the sum over the loops strictly inside it."""
    loops = len(values)
    is_inside = jnp.triu(jnp.ones((loops, loops)), 1)
    # With only two axes, the gradient needs no transposition.
    return jnp.dot(is_inside, values.reshape(loops, -1), precision="highest").reshape(values.shape)


def loop_sum(values: Array) -> Array:
    """The sum over the loops. On a CPU, `values.sum(0)` is four times slower if a factor of `values` is broadcast."""
    loops = len(values)
    return jnp.dot(jnp.ones((1, loops)), values.reshape(loops, -1), precision="highest").reshape(values.shape[1:])


def power_of_two_in(integers: Array) -> Array:
    """The greatest power of two that divides each integer."""
    return integers & -integers


class StoreAnalysis(NamedTuple):
    """What the analysis for one kind of machine finds, as arrays `[S, N]` by name.

    `quantities` describe each store to the network. `work` is the busiest core's work of each kind.
    """

    quantities: dict[str, Array]
    work: dict[str, Array]


class Footprint(NamedTuple):
    """How some elements of a buffer lie in memory."""

    lines: Array  # of a cache
    runs: Array  # contiguous ones
    run: Array  # the elements of each
    pitch: Array  # the bytes from the start of one run to that of the next


class Unrolling(NamedTuple):
    """What a compiler unrolls without being asked."""

    statements: int  # the most that the unrolled loops may make
    scalarised_loops: bool = True  # whether that includes a vector loop which TVM had to make serial


class Body:
    """Each store as a compiler leaves it: vector lanes and unrolled loops form a body, which rolled loops repeat.

    Attributes:
        extent: `[L, S, N]`, how often each loop repeats the store.
        exists: `[L, S, N]`, the weight of a loop's having more than one iteration.
        vector: `[L, S, N]`, the weight of a loop's becoming vector lanes. `unrolled` and `rolled` are the like.
        serial: `[L, S, N]`, which loops one thread runs alone.
        spread: `[L, S, N]`, which loops are shared among cores or threads.
        iterations: `[S, N]`, the executions of each store.
        bodies: `[S, N]`, the executions of each store's body.
        real: `[S, B, N]`, which buffers are not padding.
        written: `[B, 1]`, which buffer is the written one.
        loads: `[S, B, N]`, the different loads of each buffer in one execution.
        scope: for "global", "shared" and "local", which buffers `[S, B, N]` lie there.
    """

    def __init__(self, nests: Nests, cache_line: ArrayLike, unrolling: Unrolling) -> None:
        tables = nests.tables
        self.nests = nests
        self.cache_line = cache_line
        self.scope = {name: tables.scope == number for number, name in enumerate(SCOPES)}
        self.real = nests.element > 0
        self.written = (jnp.arange(nests.element.shape[1]) == 0)[:, None]
        self.loads = tables.loads

        parallel = nests.is_kind(Annotation.PARALLEL)
        self.reduces = tables.reduces
        self.virtual = nests.is_kind(Annotation.VTHREAD)
        self.spread = (nests.bound & ~self.virtual) | parallel
        self.serial = ~nests.bound & ~parallel

        # The threads around a shared buffer fill it together, so they do not repeat its store.
        outer_threads = nests.is_kind(Annotation.VTHREAD, *THREADS) & nests.outer
        self.extent = jnp.where(outer_threads & self.scope["shared"][None, :, 0], 1.0, nests.extent)
        self.exists = jnp.minimum(self.extent - 1, 1.0)
        self.log_extent = jnp.log2(self.extent)
        self.log_reach = jnp.log2(tables.reach)
        self.log_iterations = self.log_extent.sum(0)
        self.iterations = from_log(self.log_iterations)

        self.vector = jnp.float32(nests.is_kind(Annotation.VECTORIZE)) * (1 - tables.scalarised)[None]
        self.unrolled = self._unrolled(unrolling)
        self.in_body = self.unrolled + self.vector
        self.rolled = (1 - self.in_body) * jnp.float32(self.serial)
        self.log_unrolled = self.log_product(self.unrolled)
        self.log_lanes = self.log_product(self.vector)
        self.bodies = from_log(self.log_iterations - self.log_unrolled - self.log_lanes)

    def _unrolled(self, unrolling: Unrolling) -> PerLoop:
        """A loop is unrolled if it is marked so, is a virtual thread, or makes no more statements than the limit."""
        nests = self.nests
        serial = jnp.float32(self.serial)
        log_statements = self.log_extent * (1 - self.vector) * serial
        log_limit = jnp.log2(jnp.maximum(nests.tables.auto_unroll, unrolling.statements))
        log_room = log_limit[None] - log_statements - inner_sum(log_statements)
        exempt = self.vector if unrolling.scalarised_loops else jnp.float32(nests.is_kind(Annotation.VECTORIZE))
        fits = ramp(_JUST_OVER_ONE + _UNROLL_STEEPNESS * log_room) * (1 - exempt)
        return jnp.where(nests.is_kind(Annotation.UNROLL) | self.virtual, 1.0, fits * serial)

    def in_scope(self, scope: str) -> PerBuffer:
        """1 for each buffer that lies in this scope."""
        return jnp.float32(self.scope[scope])

    def log_product(self, loops: Array) -> PerStore:
        """The logarithm of the product of some loops' extents. `loops` is a weight or a flag for each."""
        return (jnp.float32(loops) * self.log_extent).sum(0)

    def product(self, loops: Array) -> PerStore:
        """The product of some loops' extents."""
        return from_log(self.log_product(loops))

    def log_reached(self, loops: Array) -> PerBuffer:
        """The logarithm of how many elements of each buffer some loops lead to."""
        return loop_sum(jnp.float32(loops[:, :, None]) * self.log_reach)

    def nth_innermost(self, loops: Array, n: int) -> PerLoop:
        """A weight of 1 on the n-th innermost, from 0, of those among `loops` that exist."""
        present = jnp.float32(loops) * self.exists
        return present * ramp(1 - jnp.abs(inner_sum(present) - n))

    def rolled_trips(self, share: Array) -> PerStore:
        """The trips of all the rolled loops, for a core that runs this share of the iterations."""
        trips = from_log(self.log_iterations[None] - inner_sum(self.log_extent))
        return (self.rolled * self.exists * trips * share[None]).sum(0)

    @cached_property
    def read(self) -> PerBuffer:
        """1 for each real buffer but the written one."""
        return jnp.float32((~self.written)[None] & self.real)

    @cached_property
    def accumulates(self) -> PerStore:
        """1 for a store that also loads the buffer that it writes, as a reduction's update does."""
        return jnp.float32(self.loads[:, 0] > 0)

    @cached_property
    def outer_iterations(self) -> PerStore:
        """The iterations of the other stages' loops around each store."""
        return self.product(self.nests.outer)

    @cached_property
    def multiply_adds(self) -> PerStore:
        """The pairs of an addition and a multiplication in one execution, which fuse into one instruction."""
        return jnp.minimum(self.nests.count("float_add"), self.nests.count("float_mul"))

    @cached_property
    def branches(self) -> PerStore:
        """The conditional expressions and guards that one execution tests."""
        return self.nests.count("float_branch", "int_branch", "guard_cmp", "reduce_guard_cmp")

    @cached_property
    def loops_inside(self) -> PerLoop:
        """How many loops exist inside each."""
        return inner_sum(self.exists)

    @cached_property
    def around_others(self) -> Bool[Array, "L S #N"]:
        """Which loops also lie around another store."""
        other_stores = ~jnp.eye(len(self.nests.mask), dtype=bool)[None, :, :, None]
        return ((self.nests.tables.after_update > 0) & other_stores).any(2) | self.nests.outer

    @cached_property
    def uses(self) -> PerLoopAndBuffer:
        """The weight of a loop's moving through a buffer."""
        return jnp.minimum(self.log_reach, 1.0)

    @cached_property
    def log_distinct(self) -> PerBuffer:
        """The different elements in one body, which are left to load once common subexpressions are shared."""
        own_loops = self.in_body * jnp.float32(~self.virtual)
        log_boxes = own_loops[:, :, None] * jnp.log2(self.nests.touched)
        # A loop of extent 1 adds nothing to the body, but where it ties with the others it keeps its slope.
        largest = jax.lax.stop_gradient(jnp.where(self.extent[:, :, None] > 1, log_boxes, 0.0).max(0))
        log_box = jnp.where(log_boxes <= largest[None], log_boxes, 0.0).max(0)
        return jnp.minimum(self.log_reached(own_loops), log_box) + self.log_reached(self.virtual)

    @cached_property
    def distinct(self) -> PerBuffer:
        """The different elements of each real buffer in one body."""
        return from_log(self.log_distinct) * jnp.float32(self.real)

    @cached_property
    def log_hoisted(self) -> PerBuffer:
        """The iterations of the rolled loops around the body during which a buffer's elements can stay in registers."""
        rolled = self.rolled[:, :, None]
        moves = rolled * self.uses
        invariant = rolled * ramp(1 - inner_sum(moves) - moves)
        return loop_sum(invariant * self.log_extent[:, :, None])

    @cached_property
    def strides(self) -> PerLoopAndBuffer:
        """The true strides, in elements. A packed weight lies in the order of the loops."""
        is_packed = self.nests.tables.packed > 0
        return jnp.where(is_packed[None], from_log(inner_sum(self.log_reach)), self.nests.stride)

    def footprint_of(self, sides: Sequence[Array], log_elements: Array) -> Footprint:
        """The footprint of so many elements, spread over a box that has a side for each of the buffer's dimensions."""
        tables = self.nests.tables
        with_rank = partial(jax.lax.broadcast_to_rank, rank=log_elements.ndim)
        sizes = [with_rank(size) for size in jnp.unstack(tables.allocated)]

        # From the last dimension on, a run grows for as long as the box covers each dimension whole.
        run = box = stride = contiguous = jnp.ones(())
        pitch = jnp.zeros(())
        for side, size in zip(reversed(sides), reversed(sizes)):
            starts_new_runs = (pitch == 0) & (contiguous < 0.5) & (side > 1.5)
            pitch = jnp.where(starts_new_runs, stride, pitch)
            run = run * (1 + contiguous * (side - 1))
            box = box * side
            stride = stride * size
            contiguous = contiguous * ramp(2 * side / size - 1) ** 8

        elements = jnp.minimum(from_log(log_elements), box)
        is_packed = with_rank(tables.packed > 0)
        run = jnp.where(is_packed, elements, run)
        box = jnp.where(is_packed, elements, box)
        element_bytes = with_rank(tables.element_bytes)
        real = jnp.float32(with_rank(self.real))
        runs = box / run
        lines = runs * jnp.maximum(run * element_bytes / self.cache_line, 1.0)
        return Footprint(
            lines=jnp.minimum(lines, elements) * real,
            runs=jnp.minimum(runs, elements) * real,
            run=jnp.minimum(run, elements),
            pitch=pitch * element_bytes,
        )

    @cached_property
    def footprint(self) -> Footprint:
        """The footprint of each buffer while this loop and those inside it run. Each field is `[L, S, B, N]`."""
        return self.footprint_of(self.nests.sides, inner_sum(self.log_reach) + self.log_reach)

    @cached_property
    def footprint_bytes(self) -> PerLoopAndBuffer:
        """The bytes, in whole lines, that each buffer takes in a cache while this loop and those inside it run."""
        return self.footprint.lines * self.cache_line

    @cached_property
    def bytes_with_conflicts(self) -> PerLoop:
        """The capacity that all buffers need, given that rows a power of two apart use only some of a cache's sets."""
        pitch = jnp.round(jax.lax.stop_gradient(self.footprint.pitch).clip(1, 2**30)).astype(jnp.int32)
        spacing = jnp.float32(jnp.minimum(power_of_two_in(pitch), _CACHE_WAY_BYTES))
        return jnp.maximum(self.footprint_bytes, (self.footprint.runs - 1) * spacing).sum(2)

    def bytes_missed(self, capacity: ArrayLike) -> PerStore:
        """The bytes that are brought into a cache of this capacity."""
        held = self.footprint_bytes.sum(2)
        return self._misses(capacity, needed=held, counted=held, per_access=self.cache_line)

    def bytes_missed_with_conflicts(self, capacity: ArrayLike) -> PerStore:
        """The bytes that are brought into a set-associative cache of this capacity."""
        held = self.footprint_bytes.sum(2)
        return self._misses(capacity, needed=self.bytes_with_conflicts, counted=held, per_access=self.cache_line)

    def runs_missed(self, capacity: ArrayLike) -> PerStore:
        """The contiguous runs that are brought into a cache of this capacity."""
        runs = self.footprint.runs.sum(2)
        return self._misses(capacity, needed=self.footprint_bytes.sum(2), counted=runs, per_access=1.0)

    def _misses(self, capacity: ArrayLike, needed: Array, counted: Array, per_access: ArrayLike) -> PerStore:
        """What a cache misses, if a loop reuses data only when one of its iterations fits.

        More capacity never gives more misses.

        Args:
            capacity: The cache's bytes.
            needed: `[L, S, N]`, the bytes that must fit while a loop and those inside it run.
            counted: `[L, S, N]`, the amount that is loaded meanwhile if they do, in the unit of the result.
            per_access: That amount for a single access.
        """
        buffers = jnp.float32(self.real.sum(1))[None] + jnp.zeros_like(self.extent[:1])
        needed_by_iteration = jnp.concatenate([needed[1:], buffers * self.cache_line])
        counted_by_iteration = jnp.concatenate([counted[1:], buffers * per_access])

        entries = from_log(self.log_iterations[None] - inner_sum(self.log_extent) - self.log_extent)
        with_reuse = counted * entries
        without_reuse = counted_by_iteration * entries * self.extent
        room = (capacity / jnp.maximum(needed_by_iteration, 1.0)).clip(max=1e4)
        overflows = 1 / (1 + room**3)
        return with_reuse[0] + (overflows * jnp.maximum(without_reuse - with_reuse, 0.0)).sum(0)
