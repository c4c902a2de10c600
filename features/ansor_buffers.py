"""The buffer-access group of the `ansor` set: 18 columns for each of a store's busiest buffers.

"The first loop from the inside that ..." is everywhere a running product of gates, exact at integers.
"""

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

_FEW_STORES = 32


class View:
    """The nest as TVM's extractor sees it, which leaves out the inside of a cross-thread reduction."""

    def __init__(self, nests: Nests, extent: Array, exists: Array) -> None:
        self.nests, self.extent, self.exists = nests, extent, exists
        slot = jnp.arange(nests.element.shape[1])[:, None]
        self.element = jnp.where(slot[None] < nests.tables.visible_buffers[:, None], nests.element, 0.0)
        (self.iterations, self.no_loops), before = multiplied(jnp.stack([extent, 1 - exists], 1))
        self.inside = before[:, 0]  # [L, S, N] iterations of the loops inside this one
        self.innermost = before[:, 1]  # [L, S, N] flag: no loop exists inside this one
        self.bytes_touched = _total(nests.touched * self.element[None], 2)


def _total(values: Array, axis: int) -> Array:
    """A sum over a short axis, spelled out so that it fuses with its neighbours."""
    return sum(jnp.moveaxis(values, axis, 0)[1:], jnp.moveaxis(values, axis, 0)[0])


def slots(view: View, count: int, cache_line: Array) -> Float[Array, "column S N"]:
    nests, element = view.nests, view.element
    total, no_loops = view.iterations[:, None], view.no_loops[:, None]
    partners = _Partners.of(nests)
    walked = _walk_outwards(view, partners)
    size = total * element
    unique = (no_loops + (1 - no_loops) * _first_region(nests, partners, walked["under"])) * element
    lines = jnp.maximum(
        total / walked["skipped"] * jnp.minimum(1.0, walked["first_stride"] * element / cache_line[None, None]), 1.0
    )
    unique_lines = jnp.maximum(unique / jnp.clip(_run(nests) * element, 1.0, cache_line[None, None]), 1.0)
    by_loop, serial, times = walked["by_loop"], walked["serial"], walked["times"]
    unused = 1 - by_loop - serial
    share = walked["share"] + 2 * unused
    written = (jnp.arange(element.shape[1]) == 0)[:, None]
    read = (nests.tables.loads > 0) & ((nests.tables.init_loops >= 0)[:, None] | (~written)[None])
    access = [
        jnp.broadcast_to(flag, size.shape).astype(jnp.float32)
        for flag in (~written, written[None] & ~read, written[None] & read)
    ]
    amounts = [size, unique, lines, unique_lines]
    reuse = [
        walked["distance"],
        walked["distance_bytes"],
        times,
        *(amount * share for amount in amounts),
        walked["stride"],
    ]
    columns = jnp.stack([*access, *map(slog, amounts), by_loop, serial, unused, *map(slog, reuse)])

    place = _places(lines, size, element > 0)
    filled = min(count, element.shape[1])
    ordered = jnp.stack([_total(jnp.where((place == slot)[None], columns, 0.0), 2) for slot in range(filled)])
    return jnp.pad(ordered, ((0, count - filled), (0, 0), (0, 0), (0, 0))).reshape(-1, *view.iterations.shape)


def _places(lines: Array, size: Array, real: Array) -> Array:
    """Each buffer's slot: by lines, then bytes, descending; on a tie the one mentioned later goes first."""
    lines, size = jax.lax.optimization_barrier(jax.lax.stop_gradient((lines, size)))  # one rounding for both sides
    place = jnp.zeros(lines.shape, jnp.int32)
    slot = jnp.arange(lines.shape[1])[:, None]
    for other in range(lines.shape[1]):
        a, b = lines[:, other, None], size[:, other, None]
        ahead = (a > lines) | ((a == lines) & ((b > size) | ((b == size) & (other > slot)[None])))
        place += jnp.int32(ahead & real[:, other, None])
    return jnp.where(real, place, -1)


class _Partners(NamedTuple):
    """Earlier accesses to the same buffer: which they are; by loop, their level there and how many they count for."""

    store: Int[Array, "P S B #N"]
    slot: Int[Array, "P S B #N"]
    level: Int[Array, "L P S B #N"]
    times: Int[Array, "L P S B #N"]

    @classmethod
    def of(cls, nests: Nests) -> "_Partners":
        tables = nests.tables
        store, slot, row = tables.partner_store - 1, tables.partner_slot, jnp.arange(len(nests.mask))[:, None, None]
        update, initial = (_of_partner(levels, store) for levels in (tables.after_update, tables.after_initial))
        update, initial = update * jnp.int32(store != row[None])[None], initial * jnp.int32(slot == 0)[None]
        times = jnp.sign(update) + jnp.sign(initial)
        level = jnp.maximum(jnp.maximum(update, initial) - 1, 0)
        return cls(jnp.maximum(store, 0), slot, *jax.lax.optimization_barrier((level, times)))


def _of_partner(levels: Array, store: Array) -> Array:
    """Look up each partner's store, from `[L, S, other, N]` to `[L, P, S, B, N]`.

    Selects are quicker than a gather, but slow to compile if many.
    """
    count = levels.shape[2]
    if count <= _FEW_STORES:
        return sum(jnp.where((store == other)[None], levels[:, None, :, other, None], 0) for other in range(count))  # type: ignore[return-value]
    return jnp.take_along_axis(levels[:, None], jnp.maximum(store, 0)[None], 3) * jnp.int32(store >= 0)[None]


def _first_region(nests: Nests, partners: _Partners, under: Float[Array, "P S B N"]) -> Float[Array, "S B N"]:
    """The region of the first access to a buffer under this store's outermost loop. `under` flags those that are."""
    region, place = nests.touched[0], nests.tables.partner_place
    first = product([under, *(1 - under[n][None] * jnp.float32(place[n][None] < place) for n in range(len(under)))])
    return _total(first * pick(region, partners.store, partners.slot), 0) + product(list(1 - under)) * region


def _run(nests: Nests) -> Float[Array, "S B N"]:
    """TVM's idea of a contiguous run: the last dimension whose size equals the span of the *written* buffer there."""
    run = jnp.ones_like(nests.tables.shape[0])
    for size, written in zip(nests.tables.shape, nests.tables.span[:, 0, :, :1]):
        run = jnp.where((jnp.abs(written - size) < 0.5) & (size[:, :1] > 0), size, run)
    return run


def _gathered(view: View) -> tuple[Float[Array, "L S N"], Float[Array, "L S #N"]]:
    """The bytes touched under each loop, over all the stores so far; and the bytes of one element an access."""
    nests, first = view.nests, view.element[:, 0]
    touched, one_each, stores = [], [], jnp.arange(len(first))[:, None]
    for level, by_loop, each in (
        (nests.tables.after_update, view.bytes_touched, view.element.sum(1)),
        (nests.tables.after_initial, nests.touched[:, :, 0] * first[None], first),
    ):
        touched.append(_total(jnp.where(level > 0, pick(by_loop, jnp.maximum(level - 1, 0), stores), 0.0), 2))
        one_each.append(_total(jnp.float32(level > 0) * each[None, None], 2))
    return touched[0] + touched[1], one_each[0] + one_each[1]


def _walk_outwards(view: View, partners: _Partners) -> dict[str, Array]:
    """Stride and reuse: each is settled by the first loop, from the inside, that has some property."""
    nests = view.nests
    theirs = pick(nests.touched, partners.level, partners.store, partners.slot)
    least = nests.touched
    for n in range(len(partners.store)):
        least = jnp.where(partners.times[:, n] > 0, jnp.minimum(least, theirs[:, n]), least)
    per_store = (view.extent, view.exists, view.inside, view.innermost, *_gathered(view))
    per_buffer = (nests.tables.uses, nests.tables.stride, least, partners.times)

    def step(so_far: dict[str, Array], here: tuple) -> tuple[dict[str, Array], None]:
        extent, exists, inside, innermost, touched, one_each = (value[:, None] for value in here[0])
        uses, stride, least, times = here[1]
        uses, earlier = jnp.minimum(uses, exists), _total(times, 0).astype(jnp.float32)
        misses, new = exists - uses, dict(so_far)
        # Lines: TVM divides by the innermost loop's extent once for every loop that it passes over.
        new["last"] += innermost * (extent - 1)
        new["skipped"] = jnp.minimum(so_far["skipped"] * (1 + so_far["seeking"] * misses * (new["last"] - 1)), 1e18)
        new["first_stride"] += so_far["seeking"] * uses * stride
        new["stride"] += innermost * uses * stride
        new["seeking"] *= 1 - uses
        by_loop, serial = so_far["open"] * misses, so_far["open"] * uses * jnp.float32(earlier > 0)
        new["open"] -= by_loop + serial
        new["by_loop"] += by_loop
        new["serial"] += serial
        new["times"] += by_loop * extent + serial * earlier
        new["share"] += by_loop / extent + serial / jnp.maximum(earlier, 1)
        new["distance"] += by_loop * inside + serial * least / extent
        new["distance_bytes"] += by_loop * (innermost * one_each + so_far["inner_bytes"]) + serial * touched / extent
        new["inner_bytes"] = exists * touched + (1 - exists) * so_far["inner_bytes"]
        new["under"] = exists[None] * jnp.float32(times > 0) + (1 - exists)[None] * so_far["under"]
        return new, None

    zero, one = jnp.zeros_like(nests.touched[0]), jnp.ones_like(nests.touched[0])
    start = dict.fromkeys(
        ["first_stride", "stride", "by_loop", "serial", "times", "share", "distance", "distance_bytes"], zero
    )
    start |= {"skipped": one, "seeking": one, "open": one, "last": one[:, :1], "inner_bytes": zero[:, :1]}
    start["under"] = jnp.zeros((len(partners.store), *zero.shape), zero.dtype)
    return jax.lax.scan(step, start, (per_store, per_buffer), reverse=True)[0]
