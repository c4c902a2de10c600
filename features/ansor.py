"""The `ansor` set: TVM v0.8's per-store features, quirks included. docs/features.md gives every column's formula.

These quirks of TVM's are kept, so that numbers compare with the literature:

- A reduction's update replaces the row of its initial store, whose accesses still count towards reuse and regions.
- Regions ignore guards, so a split that does not divide reaches past the buffer.
- `stride` is guessed from the order of an index's terms: it is the last factor met after the variable, or else 2.
- TVM files regions under a loop's address, and reuses the addresses of bound loops. So the n-th bound loop around a
  store inherits the regions of the n-th around every earlier store, even in another kernel.
- Of a cross-thread reduction only the store of the result is seen, with no reads and no arithmetic.
- An unroll pragma on a bound loop is lost, an inlined `const_matrix` reads as 1, and layout rewrite is ignored.
- A division by a constant float counts as a multiplication.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from costmodel.features import ansor_buffers
from costmodel.features.ansor_buffers import VisibleNests
from costmodel.features.core.nests import LARGEST, Nests, multiplied, pick, slog
from costmodel.lowering.tabulation.counts import COUNTS
from costmodel.schedule.steps import THREAD_BLOCKS, THREADS, Annotation

_TYPED_OPERATIONS = {
    "mad": (),
    "addsub": ("add",),
    "mul": ("mul",),
    "divmod": ("div",),
    "cmp": ("cmp", "minmax"),
    "mathfunc": ("call", "branch"),
    "otherfunc": (),
}
_OPERATIONS = {
    **{
        f"{number}_{column}": tuple(f"{number}_{count}" for count in counts)
        for number in ("float", "int")
        for column, counts in _TYPED_OPERATIONS.items()
    },
    "bool_op": ("logic",),
    "select_op": ("select",),
}
"""For each of TVM's columns of operations, the counts of ours that it adds up. TVM never fills those that have none."""

_ANNOTATIONS = {"vec": Annotation.VECTORIZE, "unroll": Annotation.UNROLL, "parallel": Annotation.PARALLEL}
_PLACED_POSITIONS = [place + axis for axis in ("Spatial", "Reduce") for place in ("Inner", "Middle", "Outer")]
_POSITIONS = ["None", *_PLACED_POSITIONS, "Mixed"]
_CURVE_SAMPLES = 10


class _Annotated(NamedTuple):
    """The loops that have each annotation, as arrays `[annotation, S, N]`."""

    loops: Array  # their number
    product: Array  # of their extents
    innermost_extent: Array
    none: Array  # 1 if there are none


def names(buffers: int = 5) -> list[str]:
    """TVM's names of the columns, with so many buffer slots."""
    of_annotation = ["num", "prod", "len", *(f"type.kPos{position}" for position in _POSITIONS)]
    return [
        *_OPERATIONS,
        *(f"{annotation}_{name}" for annotation in _ANNOTATIONS for name in of_annotation),
        "is_gpu",
        *(f"{index}Idx_{letter}_len" for index in ("block", "thread") for letter in "xyz"),
        "vthread_len",
        *(f"B{slot}.{name}" for slot in range(buffers) for name in ansor_buffers.NAMES),
        *(f"arith_intensity_curve_{n}" for n in range(_CURVE_SAMPLES)),
        *("alloc_size", "alloc_prod", "alloc_outer_prod", "alloc_inner_prod"),
        *("outer_prod", "num_loops", "auto_unroll_max_step"),
    ]


def extract(nests: Nests, buffers: int = 5, cache_line: int | None = None) -> Float[Array, "column S N"]:
    """TVM's columns. `buffers` is the number of buffer slots, and `cache_line`, in bytes, replaces the target's."""
    visible = VisibleNests(nests)
    counts = _operation_counts(nests)
    float_counts = counts[: len(_TYPED_OPERATIONS)]  # these come first
    flops = sum(float_counts, jnp.zeros_like(visible.iterations))
    line = nests.tables.cache_line if cache_line is None else jnp.full(1, cache_line, jnp.float32)
    return jnp.concatenate(
        [
            slog(counts * visible.iterations[None]),
            _annotation_columns(visible),
            _thread_columns(visible),
            ansor_buffers.extract(visible, buffers, line),
            _intensity_curve(visible, flops),
            _allocation_and_loop_columns(visible),
        ]
    )


def _operation_counts(nests: Nests) -> Float[Array, "16 S N"]:
    """The operations in one execution of each store. TVM counts none for a cross-thread reduction."""
    is_cross_thread = (nests.tables.init_loops < 0) & (nests.tables.loads[:, 0] != 0)
    is_added = np.array([[count in added for count in COUNTS] for added in _OPERATIONS.values()], np.float32)
    return jnp.tensordot(is_added, nests.tables.counts, 1, precision="highest") * jnp.float32(~is_cross_thread)[None]


def _annotation_columns(visible: VisibleNests) -> Float[Array, "33 S N"]:
    """The columns for vectorised, unrolled and parallel loops.

    TVM never works out a position: a store under an annotated loop is "mixed", and any other "none".
    """
    annotations = np.array(list(_ANNOTATIONS.values()), np.int32)[:, None, None]

    def past_loop(inside: _Annotated, loop: tuple[Array, ...]) -> tuple[_Annotated, None]:
        kind, exists, extent = (array[None] for array in loop)
        marked = jnp.float32(kind == annotations) * exists
        found = _Annotated(
            loops=inside.loops + marked,
            product=jnp.minimum(inside.product * jnp.where(marked > 0, extent, 1.0), LARGEST),
            innermost_extent=inside.innermost_extent + inside.none * marked * extent,
            none=inside.none * (1 - marked),
        )
        return found, None

    zero = jnp.zeros((len(annotations), *visible.iterations.shape), jnp.float32)
    start = _Annotated(loops=zero, product=zero + 1, innermost_extent=zero, none=zero + 1)
    loops = (visible.nests.tables.kind, visible.exists, visible.extent)
    found, _ = jax.lax.scan(past_loop, start, loops, reverse=True)

    none_marked = found.none
    sizes = slog(jnp.stack([found.loops, found.product * (1 - none_marked), found.innermost_extent], 1))
    never_placed = [jnp.zeros_like(none_marked) for _ in _PLACED_POSITIONS]
    positions = jnp.stack([none_marked, *never_placed, 1 - none_marked], 1)
    return jnp.concatenate([sizes, positions], 1).reshape(-1, *none_marked.shape[1:])


def _thread_columns(visible: VisibleNests) -> Float[Array, "8 S N"]:
    """The columns for a GPU's bindings. The innermost binding of each index counts, and virtual threads multiply."""
    nests = visible.nests
    levels = jnp.stack([jnp.where(nests.is_kind(kind), nests.level, -1).max(0) for kind in THREAD_BLOCKS + THREADS])
    stores = jnp.arange(visible.extent.shape[1])[:, None]
    lengths = jnp.where(levels < 0, 1.0, pick(visible.extent, jnp.maximum(levels, 0), stores))
    virtual_threads = multiplied(jnp.where(nests.is_kind(Annotation.VTHREAD), visible.extent, 1.0)).total
    is_gpu = jnp.broadcast_to(nests.bound.any(0), virtual_threads.shape).astype(jnp.float32)
    return jnp.concatenate([is_gpu[None], slog(lengths), slog(virtual_threads)[None]])


def _intensity_curve(visible: VisibleNests, flops: Array) -> Float[Array, "10 S N"]:
    """The arithmetic intensity, sampled at tenths of the store's log2 flops.

    Each loop gives a point, whose height is its log2 flops over its log2 bytes. Straight lines join the points, so a
    sample is the sum of the parts of each line's rise that lie to its left.
    """
    log_flops = jnp.log2(jnp.maximum(flops, 1.0)[None] * visible.inner_iterations * visible.extent)
    height = log_flops / jnp.log2(jnp.maximum(visible.bytes_touched, 2.0))
    inner_log_flops = jnp.concatenate([log_flops[1:], log_flops[-1:]])
    rise = height - jnp.concatenate([height[1:], jnp.zeros_like(height[:1])])
    per_log_flop = 1 / jnp.maximum(log_flops - inner_log_flops, 1e-3)

    tenths = jnp.arange(1, _CURVE_SAMPLES + 1, dtype=jnp.float32) / _CURVE_SAMPLES
    samples = log_flops[0][None] * tenths[:, None, None]

    def add_line(curve: Array, line: tuple[Array, ...]) -> tuple[Array, None]:
        start, per_log_flop, rise, is_first_point = line
        passed = jnp.clip((samples - start) * per_log_flop, 0, 1)
        return curve + rise * (is_first_point + (1 - is_first_point) * passed), None  # flat left of the first point

    lines = tuple(array[:, None] for array in (inner_log_flops, per_log_flop, rise, visible.innermost))
    curve, _ = jax.lax.scan(add_line, jnp.zeros_like(samples), lines)
    return jnp.where((flops > 0)[None], curve * (1 - visible.no_loops)[None], 0.0)


def _allocation_and_loop_columns(visible: VisibleNests) -> Float[Array, "7 S N"]:
    nests = visible.nests
    outer_iterations = multiplied(jnp.where(nests.outer, visible.extent, 1.0)).total
    elements = nests.allocated[:, 0]
    columns = [
        elements * nests.element[:, 0],
        elements * outer_iterations,
        outer_iterations,
        visible.iterations / outer_iterations,
        visible.iterations,
        visible.exists.sum(0),
        nests.tables.auto_unroll,
    ]
    return slog(jnp.stack(columns))
