"""The buffer-access group of the `ansor` set: 18 columns for each of a store's busiest buffers.

TVM often looks for "the first loop from the inside that ...". Here that is a running product of weights between 0 and
1, which is exact at integer knobs. A *partner* of an access is an earlier access to the same buffer.
"""

import operator
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from costmodel.features.core.nests import Nests, multiplied, pick, product, slog

NAMES = (
    "acc_type.kRead", "acc_type.kWrite", "acc_type.kReadWrite", "bytes", "unique_bytes", "lines", "unique_lines",
    "reuse_type.kLoopMultipleRead", "reuse_type.kSerialMultipleReadWrite", "reuse_type.kNoReuse",
    "reuse_dis_iter", "reuse_dis_bytes", "reuse_ct", "bytes_d_reuse_ct", "unique_bytes_d_reuse_ct",
    "lines_d_reuse_ct", "unique_lines_d_reuse_ct", "stride",
)  # fmt: skip

_MOST_STORES_TO_SELECT = 32
"""Up to this many stores, a chain of selects is quicker than a gather. A longer one is slow to compile."""
_MOST_SKIPPED = 1e18


class VisibleNests:
    """The nests as TVM's extractor sees them, which leaves out the inside of a cross-thread reduction.

    Attributes:
        extent: `[L, S, N]`, each loop's extent.
        exists: `[L, S, N]`, whether it exists.
        inner_iterations: `[L, S, N]`, the iterations of the loops inside it.
        innermost: `[L, S, N]`, 1 if no loop exists inside it.
        bytes_touched: `[L, S, N]`, the bytes of all buffers while it runs.
        iterations: `[S, N]`, the executions of each store.
        no_loops: `[S, N]`, 1 if no loop exists around a store.
        element: `[S, B, N]`, the bytes of a buffer's element, or 0 if TVM does not see the buffer.
    """

    def __init__(self, nests: Nests) -> None:
        self.nests = nests
        sees_loop = nests.level < nests.tables.visible_loops[None]
        self.extent = jnp.where(sees_loop, nests.extent, 1.0)
        self.exists = jnp.where(sees_loop, nests.exists, 0.0)

        products = multiplied(jnp.stack([self.extent, 1 - self.exists], 1))
        self.iterations, self.no_loops = products.total
        self.inner_iterations = products.before[:, 0]
        self.innermost = products.before[:, 1]

        slot = jnp.arange(nests.element.shape[1])[:, None]
        self.element = jnp.where(slot[None] < nests.tables.visible_buffers[:, None], nests.element, 0.0)
        self.bytes_touched = _short_sum(nests.touched * self.element[None], 2)


class _Partners(NamedTuple):
    """The partners of each access."""

    store: Int[Array, "P S B #N"]
    slot: Int[Array, "P S B #N"]
    level: Int[Array, "L P S B #N"]  # of each of this store's loops, around the partner
    accesses: Int[Array, "L P S B #N"]  # under that loop: the partner's update, its initial store, both or neither

    @classmethod
    def of(cls, nests: Nests) -> "_Partners":
        tables = nests.tables
        store = tables.partner_store - 1
        slot = tables.partner_slot
        own_store = jnp.arange(len(nests.mask))[:, None, None]
        update = _at_partners(tables.after_update, store) * jnp.int32(store != own_store[None])[None]
        initial = _at_partners(tables.after_initial, store) * jnp.int32(slot == 0)[None]
        level = jnp.maximum(jnp.maximum(update, initial) - 1, 0)
        accesses = jnp.sign(update) + jnp.sign(initial)
        return cls(jnp.maximum(store, 0), slot, *jax.lax.optimization_barrier((level, accesses)))


class _WalkedLoop(NamedTuple):
    """One loop level, as the outward walk reads it. The first six are `[S, 1, N]`, and the rest are by buffer."""

    extent: Array
    exists: Array
    inner_iterations: Array
    innermost: Array
    bytes_so_far: Array  # that this store and the earlier ones touch under the loop
    element_bytes_so_far: Array  # of one element for each of their accesses
    uses: Array
    stride: Array
    least_touched: Array  # the elements of the smallest region among the access and its partners
    partner_accesses: Array


class _Walk(NamedTuple):
    """What a walk over the loops, from the innermost out, has found so far for each buffer."""

    innermost_extent: Array
    innermost_stride: Array
    inner_bytes: Array  # `bytes_so_far` of the last loop that exists
    partner_inside: Array  # 1 for each partner under the last loop that exists

    seeks_stride: Array  # 1 until a loop has indexed the buffer
    first_stride: Array  # that loop's stride
    skipped: Array  # what TVM divides the lines by, for the loops passed on the way there

    seeks_reuse: Array  # 1 until a loop has reused the buffer
    loop_reuse: Array  # 1 if that loop does not index the buffer
    serial_reuse: Array  # 1 if it holds an earlier access to the buffer
    reuses: Array
    per_reuse: Array  # the inverse of `reuses`
    distance: Array  # between two uses, in iterations
    distance_bytes: Array


def extract(visible: VisibleNests, slots: int, cache_line: Array) -> Float[Array, "column S N"]:
    """The columns of `NAMES` for each of so many buffer slots, the busiest buffer first."""
    nests = visible.nests
    element = visible.element
    iterations = visible.iterations[:, None]
    no_loops = visible.no_loops[:, None]
    line = cache_line[None, None]
    partners = _Partners.of(nests)
    walk = _walk_outwards(visible, partners)

    total_bytes = iterations * element
    unique_bytes = (no_loops + (1 - no_loops) * _first_region(nests, partners, walk.partner_inside)) * element
    lines_per_access = jnp.minimum(1.0, walk.first_stride * element / line)
    lines = jnp.maximum(iterations / walk.skipped * lines_per_access, 1.0)
    unique_lines = jnp.maximum(unique_bytes / jnp.clip(_contiguous_run(nests) * element, 1.0, line), 1.0)
    amounts = jnp.stack([total_bytes, unique_bytes, lines, unique_lines])

    no_reuse = 1 - walk.loop_reuse - walk.serial_reuse
    per_reuse = walk.per_reuse + 2 * no_reuse  # TVM takes no reuse for half a use
    columns = jnp.concatenate(
        [
            jnp.stack(_access_types(nests, total_bytes.shape)),
            slog(amounts),
            jnp.stack([walk.loop_reuse, walk.serial_reuse, no_reuse]),
            slog(jnp.stack([walk.distance, walk.distance_bytes, walk.reuses])),
            slog(amounts * per_reuse[None]),
            slog(walk.innermost_stride[None]),
        ]
    )
    return _in_slots(columns, _ranks(lines, total_bytes, element > 0), slots)


def _short_sum(values: Array, axis: int) -> Array:
    """A sum over a short axis, spelled out so that it fuses with its neighbours."""
    return reduce(operator.add, jnp.moveaxis(values, axis, 0))


def _access_types(nests: Nests, shape: tuple[int, ...]) -> list[Array]:
    """Flags for the buffers that are only read, only written, and both."""
    written = (jnp.arange(nests.element.shape[1]) == 0)[:, None]
    has_initial_store = nests.tables.init_loops >= 0
    read = (nests.tables.loads > 0) & (has_initial_store[:, None] | (~written)[None])
    flags = (~written, written[None] & ~read, written[None] & read)
    return [jnp.broadcast_to(flag, shape).astype(jnp.float32) for flag in flags]


def _ranks(lines: Array, total_bytes: Array, real: Array) -> Array:
    """Each real buffer's rank by lines and then bytes, most first. On a tie, the one mentioned later goes first."""
    # The barrier makes both sides of a comparison round alike.
    lines, total_bytes = jax.lax.optimization_barrier(jax.lax.stop_gradient((lines, total_bytes)))
    buffers = lines.shape[1]
    own = jnp.arange(buffers)[:, None]
    rank = jnp.zeros(lines.shape, jnp.int32)
    for other in range(buffers):
        other_lines = lines[:, other, None]
        other_bytes = total_bytes[:, other, None]
        wins_tie = (other_bytes > total_bytes) | ((other_bytes == total_bytes) & (other > own)[None])
        is_ahead = (other_lines > lines) | ((other_lines == lines) & wins_tie)
        rank += jnp.int32(is_ahead & real[:, other, None])
    return jnp.where(real, rank, -1)


def _in_slots(columns: Array, ranks: Array, slots: int) -> Float[Array, "column S N"]:
    """Lay out `[column, S, B, N]` slot after slot, with each buffer in the slot of its rank and zeros in the rest."""
    _, stores, buffers, batch = columns.shape
    filled = min(slots, buffers)
    ordered = jnp.stack([_short_sum(jnp.where((ranks == slot)[None], columns, 0.0), 2) for slot in range(filled)])
    return jnp.pad(ordered, ((0, slots - filled), (0, 0), (0, 0), (0, 0))).reshape(-1, stores, batch)


def _at_partners(levels: Array, store: Array) -> Array:
    """Look up each partner's store, from `[L, S, other store, N]` to `[L, P, S, B, N]`. No partner gives 0."""
    stores = levels.shape[2]
    if stores > _MOST_STORES_TO_SELECT:
        return jnp.take_along_axis(levels[:, None], jnp.maximum(store, 0)[None], 3) * jnp.int32(store >= 0)[None]
    selected = (jnp.int32(store == other)[None] * levels[:, None, :, other, None] for other in range(stores))
    return reduce(operator.add, selected)


def _first_region(nests: Nests, partners: _Partners, inside: Float[Array, "P S B N"]) -> Float[Array, "S B N"]:
    """The elements of the first access to a buffer under a store's outermost loop. `inside` flags partners there."""
    region = nests.touched[0]
    place = nests.tables.partner_place
    not_preceded = (1 - inside[n][None] * jnp.float32(place[n][None] < place) for n in range(len(inside)))
    is_first = product([inside, *not_preceded])
    of_partners = _short_sum(is_first * pick(region, partners.store, partners.slot), 0)
    return of_partners + product(1 - inside) * region


def _contiguous_run(nests: Nests) -> Float[Array, "S B N"]:
    """TVM's idea of a contiguous run: the last dimension whose size equals the span of the *written* buffer there."""
    run = jnp.ones_like(nests.tables.shape[0])
    for size, written_span in zip(nests.tables.shape, nests.tables.span[:, 0, :, :1]):
        matches = (jnp.abs(written_span - size) < 0.5) & (size[:, :1] > 0)
        run = jnp.where(matches, size, run)
    return run


def _bytes_so_far(visible: VisibleNests) -> tuple[Float[Array, "L S N"], Float[Array, "L S #N"]]:
    """Under each loop, over a store and those before it: the bytes touched, and the bytes of one element an access."""
    nests = visible.nests
    written_element = visible.element[:, 0]
    stores = jnp.arange(len(written_element))[:, None]

    def touched(levels: Array, bytes_by_loop: Array) -> Array:
        theirs = pick(bytes_by_loop, jnp.maximum(levels - 1, 0), stores)
        return _short_sum(jnp.where(levels > 0, theirs, 0.0), 2)

    def one_element(levels: Array, bytes_by_store: Array) -> Array:
        return _short_sum(jnp.float32(levels > 0) * bytes_by_store[None, None], 2)

    updates = nests.tables.after_update
    initials = nests.tables.after_initial
    written_bytes = nests.touched[:, :, 0] * written_element[None]
    return (
        touched(updates, visible.bytes_touched) + touched(initials, written_bytes),
        one_element(updates, visible.element.sum(1)) + one_element(initials, written_element),
    )


def _least_touched(nests: Nests, partners: _Partners) -> Float[Array, "L S B N"]:
    of_partners = pick(nests.touched, partners.level, partners.store, partners.slot)
    least = nests.touched
    for n in range(len(partners.store)):
        least = jnp.where(partners.accesses[:, n] > 0, jnp.minimum(least, of_partners[:, n]), least)
    return least


def _walk_outwards(visible: VisibleNests, partners: _Partners) -> _Walk:
    """Find each buffer's stride and reuse. Each is settled by the first loop, from the inside, with some property."""
    nests = visible.nests
    bytes_so_far, element_bytes_so_far = _bytes_so_far(visible)
    loops = _WalkedLoop(
        extent=visible.extent[:, :, None],
        exists=visible.exists[:, :, None],
        inner_iterations=visible.inner_iterations[:, :, None],
        innermost=visible.innermost[:, :, None],
        bytes_so_far=bytes_so_far[:, :, None],
        element_bytes_so_far=element_bytes_so_far[:, :, None],
        uses=nests.uses,
        stride=nests.tables.stride,
        least_touched=_least_touched(nests, partners),
        partner_accesses=partners.accesses,
    )
    zero = jnp.zeros_like(nests.touched[0])
    one = jnp.ones_like(zero)
    start = _Walk(
        innermost_extent=one[:, :1],
        innermost_stride=zero,
        inner_bytes=zero[:, :1],
        partner_inside=jnp.zeros((len(partners.store), *zero.shape), zero.dtype),
        seeks_stride=one,
        first_stride=zero,
        skipped=one,
        seeks_reuse=one,
        loop_reuse=zero,
        serial_reuse=zero,
        reuses=zero,
        per_reuse=zero,
        distance=zero,
        distance_bytes=zero,
    )
    end, _ = jax.lax.scan(lambda walk, loop: (_past_loop(walk, loop), None), start, loops, reverse=True)
    return end


def _past_loop(walk: _Walk, loop: _WalkedLoop) -> _Walk:
    """The walk, one loop further out."""
    indexes = jnp.minimum(loop.uses, loop.exists)
    ignores = loop.exists - indexes
    earlier_accesses = _short_sum(loop.partner_accesses, 0).astype(jnp.float32)

    # For every loop that it passes over, TVM divides the lines by the extent of the innermost one.
    innermost_extent = walk.innermost_extent + loop.innermost * (loop.extent - 1)
    skipped = walk.skipped * (1 + walk.seeks_stride * ignores * (innermost_extent - 1))

    loop_reuse = walk.seeks_reuse * ignores
    serial_reuse = walk.seeks_reuse * indexes * jnp.float32(earlier_accesses > 0)
    iteration_bytes = loop.innermost * loop.element_bytes_so_far + walk.inner_bytes
    distance = loop_reuse * loop.inner_iterations + serial_reuse * loop.least_touched / loop.extent
    distance_bytes = loop_reuse * iteration_bytes + serial_reuse * loop.bytes_so_far / loop.extent

    absent = 1 - loop.exists
    return _Walk(
        innermost_extent=innermost_extent,
        innermost_stride=walk.innermost_stride + loop.innermost * indexes * loop.stride,
        inner_bytes=loop.exists * loop.bytes_so_far + absent * walk.inner_bytes,
        partner_inside=loop.exists[None] * jnp.float32(loop.partner_accesses > 0) + absent[None] * walk.partner_inside,
        seeks_stride=walk.seeks_stride * (1 - indexes),
        first_stride=walk.first_stride + walk.seeks_stride * indexes * loop.stride,
        skipped=jnp.minimum(skipped, _MOST_SKIPPED),
        seeks_reuse=walk.seeks_reuse - (loop_reuse + serial_reuse),
        loop_reuse=walk.loop_reuse + loop_reuse,
        serial_reuse=walk.serial_reuse + serial_reuse,
        reuses=walk.reuses + (loop_reuse * loop.extent + serial_reuse * earlier_accesses),
        per_reuse=walk.per_reuse + (loop_reuse / loop.extent + serial_reuse / jnp.maximum(earlier_accesses, 1)),
        distance=walk.distance + distance,
        distance_bytes=walk.distance_bytes + distance_bytes,
    )
