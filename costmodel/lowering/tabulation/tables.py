"""The padded arrays that schedules lower to. Structure is data, so one compiled function serves a whole bucket.

All of a nest's numbers lie in one flat run of *cells*, field after field.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Annotated, Generic, NamedTuple, TypeVar

import numpy as np

from costmodel.lowering.tabulation.counts import COUNTS
from costmodel.lowering.tabulation.limits import Usage

SCOPES = ("global", "shared", "local")
A = TypeVar("A")


class Varying(NamedTuple):
    """A float32 field that knobs may change, which holds `fill` in padding."""

    axes: str
    fill: int = 0


class Static(NamedTuple):
    """A field that no knob changes. In a batch of one sketch, its last axis has length 1."""

    axes: str
    dtype: str = "int32"


@dataclass(frozen=True)
class Tables(Generic[A]):
    """A batch of lowered nests. Each field has the axes named here, and then one for the batch.

    L: loops, outermost first. S: stores. B: buffers, the written one first. D: dimensions. P: partners, the earlier
    accesses to the same buffer. C: `counts.COUNTS`. U: the fields of `limits.Usage`.

    A store is a written buffer: a reduction's initial store is folded into its update.
    """

    extent: Annotated[A, Varying("LS", 1)]
    span: Annotated[A, Varying("DLSB", 1)]  # range of an index while this loop and those inside it run
    uses: Annotated[A, Varying("LSB")]  # flag: this loop indexes the buffer
    stride: Annotated[A, Varying("LSB")]  # in elements, as TVM estimates it
    reach: Annotated[A, Varying("LSB", 1)]  # how many different elements this loop leads to
    step: Annotated[A, Varying("LSB")]  # the true least distance between two of them, in the allocated layout
    warp: Annotated[A, Varying("DSB", 1)]  # range of an index over one warp and its vector lanes
    lanes: Annotated[A, Varying("SB", 1)]  # different elements that one warp asks for at once
    lane_below: Annotated[A, Varying("DSB", 1)]  # thread t is at sum(t // lane_below % lane_extent * lane_step)
    lane_extent: Annotated[A, Varying("DSB", 1)]
    lane_step: Annotated[A, Varying("DSB")]
    period: Annotated[A, Varying("S")]  # written elements within which the parallel loop's cores take turns
    shape: Annotated[A, Varying("DSB")]  # of the whole tensor; 0 past its last dimension
    allocated: Annotated[A, Varying("DSB", 1)]  # of the region that is held in memory
    counts: Annotated[A, Varying("CS")]
    points: Annotated[A, Varying("S", 1)]  # the iterations that the stage needs, without overrun or recomputation
    auto_unroll: Annotated[A, Varying("S")]
    scalarised: Annotated[A, Varying("S")]  # flag: a guard or a branch keeps the vector loop scalar
    usage: Annotated[A, Varying("US")]  # of the store's whole GPU kernel

    kind: Annotated[A, Static("LS")]
    reduces: Annotated[A, Static("LS", "bool")]
    is_store: Annotated[A, Static("S", "bool")]  # false in padding
    place: Annotated[A, Static("S")]  # grows with the place of the store's first statement in the program
    outer_loops: Annotated[A, Static("S")]  # how many of the loops belong to other stages
    init_loops: Annotated[A, Static("S")]  # how many the initial store shares with the update; -1 if there is none
    visible_loops: Annotated[A, Static("S")]  # to TVM, which cannot see inside a cross-thread reduction
    visible_buffers: Annotated[A, Static("S")]
    first_output: Annotated[A, Static("S", "bool")]
    temporary: Annotated[A, Static("S", "bool")]
    element_bytes: Annotated[A, Static("SB", "float32")]
    loads: Annotated[A, Static("SB", "float32")]  # distinct loads of the buffer
    scope: Annotated[A, Static("SB")]  # indexes SCOPES
    packed: Annotated[A, Static("SB")]  # the target's layout rewrite, if it applies to this buffer
    after_update: Annotated[A, Static("LSS")]  # 1 + this loop's level around an earlier or this update; or 0
    after_initial: Annotated[A, Static("LSS")]  # the same for an initial store
    partner_store: Annotated[A, Static("PSB")]  # 1 + the store; or 0
    partner_slot: Annotated[A, Static("PSB")]
    partner_place: Annotated[A, Static("PSB")]  # grows with that access's place in the program
    is_gpu: Annotated[A, Static("", "bool")]
    is_nvidia: Annotated[A, Static("", "bool")]
    cache_line: Annotated[A, Static("", "float32")]  # bytes
    flops: Annotated[A, Static("", "float32")]  # of the graph
    compulsory_bytes: Annotated[A, Static("", "float32")]  # of its inputs and outputs
    allowance: Annotated[A, Static("U", "float32")]


class Bucket(NamedTuple):
    """The padded sizes. XLA compiles once for each. `head` and `levels` are those of a sketch's register program."""

    loops: int
    stores: int
    buffers: int
    dims: int
    partners: int
    head: int = 0
    levels: int = 0

    def rounded(self) -> "Bucket":
        """The next standard sizes: little waste, yet similar sketches meet."""
        loops, stores = 2 if self.loops <= 16 else 4, 1 if self.stores <= 4 else 2
        return self.multiples(Bucket(loops, stores, 1, 2, 1, 64, 4 if self.levels <= 32 else 16))

    def multiples(self, steps: "Bucket") -> "Bucket":
        return Bucket(*(-(-size // (step or 1)) * (step or 1) for size, step in zip(self, steps)))

    def holds(self, other: "Bucket") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other))


def covering(buckets: Iterable[Bucket]) -> Bucket:
    """The smallest bucket that holds all of these."""
    return Bucket(*map(max, zip(*buckets)))


class Place(NamedTuple):
    """Where a field lies among the cells. `dtype` is None for a varying one."""

    start: int
    stop: int
    shape: tuple[int, ...]
    fill: int
    dtype: str | None


class Layout(NamedTuple):
    """Each field's place. The first `varying` of the `size` cells are those of the varying fields."""

    places: dict[str, Place]
    varying: int
    size: int

    def blank(self) -> np.ndarray:
        """All padding."""
        places = self.places.values()
        return np.repeat([each.fill for each in places], [each.stop - each.start for each in places]).astype(np.int32)


@lru_cache(maxsize=1024)
def layout_of(bucket: Bucket) -> Layout:
    sizes = dict(zip("LSBDP", bucket), C=len(COUNTS), U=len(Usage._fields))
    places, stop = {}, 0
    for each in fields(Tables):
        kind = each.type.__metadata__[0]  # type: ignore[union-attr]
        shape = tuple(sizes[axis] for axis in kind.axes)
        start, stop = stop, stop + math.prod(shape)
        places[each.name] = Place(start, stop, shape, getattr(kind, "fill", 0), getattr(kind, "dtype", None))
    return Layout(places, min(place.start for place in places.values() if place.dtype), stop)


def padded(cells: np.ndarray, small: Bucket, large: Bucket) -> np.ndarray:
    """One nest's cells in a larger bucket. Numbers 0 and 1 mean the same as values and as registers."""
    if small[:5] == large[:5]:
        return cells
    blank, positions = _moves(small, large)
    result = blank.astype(cells.dtype)
    result[positions] = cells
    return result


@lru_cache(maxsize=64)
def _moves(small: Bucket, large: Bucket) -> tuple[np.ndarray, np.ndarray]:
    layout = layout_of(large)
    numbers = np.arange(layout.size)
    parts = [
        numbers[new.start : new.stop].reshape(new.shape)[tuple(map(slice, old.shape))].ravel()
        for old, new in zip(layout_of(small).places.values(), layout.places.values())
    ]
    return layout.blank(), np.concatenate(parts)
