"""A batch of loop nests as arrays, from which every feature set of loop nests starts.

The batch is always the last axis, so that each operation is one long vector loop. An array that no knob changes may
have length 1 along it.
"""

import operator
from collections.abc import Iterable, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from costmodel.features.core import registers
from costmodel.lowering.tabulation.counts import COUNTS
from costmodel.lowering.tabulation.limits import Usage
from costmodel.lowering.tabulation.tables import Bucket, Tables, layout_of
from costmodel.lowering.tabulation.tabulate import GivenRows, ScheduleTables, SketchTables
from costmodel.schedule.steps import Annotation

Machine = Mapping[str, Any]
"""The numbers of `Hardware.parameters()`, which a gradient can reach."""
WIDE_WARP = "wide_warp"
"""A key that a machine has if its warps are of 64 threads."""
C_BACKEND = "c_backend"
"""A key that a machine has if its kernels are built by our C back end."""
LARGEST = 1e30
"""Products are capped here, far above any real count, so that values and gradients stay finite."""
LARGEST_COLUMN = 1e37
"""An amount is capped here before its logarithm becomes a column."""
_CPU_FLOAT64_RATE = 0.5
_LEAST_FLOAT64_RATE = 1 / 256
"""That of a GPU with no float64 units, which would have to emulate them."""

PerStore = Float[Array, "S #N"]
PerBuffer = Float[Array, "S B #N"]
PerLoop = Float[Array, "L S #N"]
PerLoopAndBuffer = Float[Array, "L S B #N"]

jax.tree_util.register_static(Bucket)


class Nests:
    """A batch of lowered loop nests.

    L runs over the loops around a store, outermost first; S over the stores; B over a store's buffers, the written one
    first; and N over the batch.

    Attributes:
        tables: Every field of the lowered nests.
        knobs: The knobs `[knob, N]`, if the whole batch is of one sketch.
        given: The ready rows of the feature sets that are computed from sketches.
        extent: `[L, S, N]`, each loop's extent.
        reduces: `[L, S, N]`, whether a loop is a reduction loop.
        uses: `[L, S, B, N]`, 1 if a loop indexes a buffer.
        stride: `[L, S, B, N]`, the least distance between two elements that a loop leads to.
        element: `[S, B, N]`, the bytes of a buffer's element, or 0 for a buffer that is padding.
        mask: `[S, N]`, which stores are real.
        level: `[L, 1, 1]`, each loop's position from the outside.
    """

    def __init__(self, tables: Tables[Array], knobs: Float[Array, "knob N"] | None, given: GivenRows) -> None:
        self.tables = tables
        self.knobs = knobs
        self.given = given
        self.extent = tables.extent
        self.reduces = tables.reduces
        self.uses = tables.uses
        self.stride = tables.step
        self.element = tables.element_bytes
        self.mask = tables.is_store
        self.batch = tables.extent.shape[-1]
        self.level = jnp.arange(len(tables.extent))[:, None, None]

    @classmethod
    def of(cls, tables: SketchTables | ScheduleTables, knobs: Float[Array, "knob N"] | None = None) -> "Nests":
        """The nests of one sketch at a batch of knobs, or those of a batch of schedules."""
        if isinstance(tables, ScheduleTables):
            return cls(_unpacked(tables), knobs, tables.given)
        assert knobs is not None
        return cls(_evaluated(tables, knobs), knobs, {})

    def count(self, *names: str) -> Float[Array, "S N"]:
        """The number of operations of these kinds in one execution of each store."""
        counts = (self.tables.counts[COUNTS.index(name)] for name in names)
        return sum(counts, jnp.zeros_like(self.extent[0]))

    def is_kind(self, *kinds: Annotation | str) -> Bool[Array, "L S #N"]:
        """Which loops have one of these annotations, such as "parallel" or "thread_x"."""
        annotations = (Annotation[kind.upper()] if isinstance(kind, str) else kind for kind in kinds)
        return reduce(operator.or_, (self.tables.kind == int(annotation) for annotation in annotations))

    @cached_property
    def usage(self) -> Usage[Array]:
        """What each store's GPU kernel uses of the target's limits. Each field is `[S, N]`."""
        return Usage(*self.tables.usage)

    @cached_property
    def bound(self) -> Bool[Array, "L S #N"]:
        """Which loops are bound to thread blocks, threads or virtual threads."""
        kind = self.tables.kind
        return (kind >= int(Annotation.VTHREAD)) & (kind <= int(Annotation.THREAD_Z))

    @cached_property
    def outer(self) -> Bool[Array, "L S #N"]:
        """Which loops belong to other stages."""
        return self.level < self.tables.outer_loops[None]

    @cached_property
    def at_root(self) -> Bool[Array, "S N"]:
        """Whether no loop of another stage exists around a store."""
        return ~(self.outer & (self.exists > 0)).any(0)

    @cached_property
    def exists(self) -> Float[Array, "L S N"]:
        """Whether each loop exists: 0 at extent 1 unless it is bound, 1 from extent 2 on, and a slope between."""
        return jnp.where(self.bound, 1.0, jnp.minimum(self.extent - 1, 1.0))

    @cached_property
    def sides(self) -> list[Float[Array, "L S B N"]]:
        """The span of each buffer's indices, dimension by dimension."""
        return [gradient_stored(side) for side in jnp.unstack(self.tables.span)]

    @cached_property
    def touched(self) -> Float[Array, "L S B N"]:
        """The elements in the box that a buffer's accesses span, while this loop and those inside it run."""
        return gradient_stored(product(self.sides))

    @cached_property
    def allocated(self) -> Float[Array, "S B N"]:
        """The elements of each buffer that are held in memory."""
        return product(self.tables.allocated)

    @property
    def margins(self) -> Float[Array, "limit N"]:
        """The room left in each GPU limit, as `log2(limit / use)`: negative past the limit, and 1 on a CPU."""
        allowed = jnp.maximum(self.tables.allowance, 0.5)
        used = jnp.maximum(self.tables.usage.max(1), 0.5)
        return jnp.where(self.tables.is_gpu[None], jnp.log2(allowed / used), 1.0)

    @property
    def valid(self) -> Bool[Array, " N"]:
        """Whether each nest is within its target's limits."""
        within = self.tables.usage.max(1) < self.tables.allowance + 0.5
        return ~self.tables.is_gpu | within.all(0)


def _unpacked(tables: ScheduleTables) -> Tables[Array]:
    """The fields of a batch of schedules, cut from their flat runs of cells."""
    batch = tables.cells.shape[1]
    fields = {}
    for name, place in layout_of(tables.bucket).places.items():
        cells = tables.cells[place.start : place.stop].reshape(*place.shape, batch)
        fields[name] = jnp.asarray(cells, place.dtype or "float32")
    return Tables(**fields)


def _evaluated(tables: SketchTables, knobs: Float[Array, "knob N"]) -> Tables[Array]:
    """The fields of a sketch at a batch of knobs. Its register program computes those that the knobs change."""
    layout = layout_of(tables.bucket)
    values = registers.run(jax.tree.map(jnp.asarray, tables.program), knobs)
    fields = {}
    for name, place in layout.places.items():
        if place.dtype:
            cells = tables.static[place.start - layout.varying : place.stop - layout.varying]
            fields[name] = jnp.asarray(cells.reshape(*place.shape, 1), place.dtype)
        else:
            numbers = tables.varying[place.start : place.stop].reshape(place.shape)
            fields[name] = gradient_stored(values.at[numbers].get(mode="promise_in_bounds"))
    return Tables(**fields)


def float64_rate(machine: Machine) -> Array:
    """A machine's peak rate in float64, over that in float32."""
    return jnp.maximum(machine.get("float64_rate", _CPU_FLOAT64_RATE), _LEAST_FLOAT64_RATE)


def cycles_per_byte(machine: Machine) -> Array:
    """The cycles that a byte to or from memory takes, at the machine's bandwidth."""
    return machine["clock_ghz"] / machine["memory_gb_per_s"]


def stored(array: Array) -> Array:
    """The array itself, written to memory once. XLA would otherwise compute it again in each loop that reads it."""
    if jax.default_backend() != "cpu":
        return jax.lax.optimization_barrier(array)
    # On a CPU, XLA fuses across a barrier, but not across a branch.
    return jax.lax.cond(jax.lax.optimization_barrier(True), lambda same: same, jnp.zeros_like, array)


@jax.custom_jvp
def gradient_stored(array: Array) -> Array:
    """The array itself, whose gradient is `stored`."""
    return array


gradient_stored.defjvps(lambda tangent, *_: stored(tangent))


def pick(array: Array, *indices: Array) -> Array:
    """Index an array for each schedule of the batch, as `array[*indices]`.

    The last axis of each index runs over the batch, or has length 1.
    """
    row = indices[0]
    for index, size in zip(indices[1:], array.shape[1:]):
        row = row * size + jax.lax.broadcast_to_rank(index, row.ndim)
    batch = array.shape[-1]
    rows = array.reshape(-1, batch)
    if row.shape[-1] == 1:
        return rows.at[row[..., 0]].get(mode="promise_in_bounds")

    position = row * batch
    if batch > 1:
        position += jax.lax.broadcasted_iota(row.dtype, row.shape, row.ndim - 1)
    # XLA gathers one number at a time, and would slow down whatever it fused with that.
    return stored(stored(rows.reshape(-1)).at[stored(position)].get(mode="promise_in_bounds"))


def product(factors: Iterable[Array]) -> Array:
    """The elementwise product of a few arrays, spelled out so that it fuses with its neighbours."""
    return reduce(operator.mul, factors)


class LoopProducts(NamedTuple):
    """The product of some values over all the loops, and at each loop the product over those that came before it."""

    total: Array
    before: Array


def multiplied(values: Array, inward: bool = False) -> LoopProducts:
    """Multiply over the loops, which are the first axis: from the innermost out, or else `inward`."""

    def multiply(so_far: Array, value: Array) -> tuple[Array, Array]:
        return jnp.minimum(so_far * value, LARGEST), so_far

    ones = jnp.ones(values.shape[1:], values.dtype)
    return LoopProducts(*jax.lax.scan(multiply, ones, values, reverse=not inward))


def slog(x: Array) -> Array:
    """TVM's shifted logarithm, `log2(x + 1)`, for values that are never negative."""
    return jnp.log2(x + 1)
