"""The padded arrays that schedules are lowered to.

A nest's structure is data in these arrays, so one compiled function serves every nest of a bucket. All of a nest's
numbers lie in one flat run of cells, field after field.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from enum import Flag, auto
from functools import lru_cache
from typing import Annotated, Generic, NamedTuple, TypeVar, get_args

import numpy as np

from costmodel.lowering.tabulation.counts import COUNTS
from costmodel.lowering.tabulation.limits import Usage

SCOPES = ("global", "shared", "local")
A = TypeVar("A")


class Varying(NamedTuple):
    """Marks a float32 field that knobs may change. Its padding holds `fill`."""

    axes: str
    fill: int = 0


class Static(NamedTuple):
    """Marks a field that no knob changes. In a batch of one sketch, its last axis has length 1."""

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
    period: Annotated[A, Varying("S")]  # written elements within which its own parallel loop's cores take turns
    shape: Annotated[A, Varying("DSB")]  # of the whole tensor; 0 past its last dimension
    allocated: Annotated[A, Varying("DSB", 1)]  # of the region that is held in memory
    counts: Annotated[A, Varying("CS")]
    points: Annotated[A, Varying("S", 1)]  # the iterations that the stage needs, without overrun or recomputation
    auto_unroll: Annotated[A, Varying("S")]
    scalarised: Annotated[A, Varying("S")]  # flag: a guard or a branch keeps the vector loop scalar
    usage: Annotated[A, Varying("US")]  # of the store's whole GPU kernel

    kind: Annotated[A, Static("LS")]  # the loop's `Annotation`
    reduces: Annotated[A, Static("LS", "bool")]
    is_store: Annotated[A, Static("S", "bool")]  # false in padding
    place: Annotated[A, Static("S")]  # grows with the place of the store's first statement in the program
    outer_loops: Annotated[A, Static("S")]  # how many of the loops belong to other stages
    init_loops: Annotated[A, Static("S")]  # how many the initial store shares with the update; -1 if there is none
    visible_loops: Annotated[A, Static("S")]  # to TVM, which cannot see inside a cross-thread reduction
    visible_buffers: Annotated[A, Static("S")]
    first_output: Annotated[A, Static("S", "bool")]
    temporary: Annotated[A, Static("S", "bool")]
    float64: Annotated[A, Static("S", "bool")]  # the store computes in float64
    element_bytes: Annotated[A, Static("SB", "float32")]
    loads: Annotated[A, Static("SB", "float32")]  # distinct loads of the buffer
    scope: Annotated[A, Static("SB")]  # a position in SCOPES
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
    float64_flops: Annotated[A, Static("", "float32")]  # those of them in operations that compute in float64
    compulsory_bytes: Annotated[A, Static("", "float32")]  # of its inputs and outputs
    allowance: Annotated[A, Static("U", "float32")]


class OptionalFields(Flag):
    """The fields of `Tables` that take long to fill. Those that no feature set reads are left blank."""

    NONE = 0
    TVM_STRIDES = auto()
    """`uses` and `stride`, which are TVM's guesses."""
    WALKS = auto()
    """`reach`, `step`, `period` and the fields of a warp, which say how a store really moves through memory."""
    ALL = TVM_STRIDES | WALKS


class Bucket(NamedTuple):
    """The sizes that tables are padded to. XLA compiles once for each bucket.

    `head` and `levels` are the sizes of a sketch's register program.
    """

    loops: int
    stores: int
    buffers: int
    dims: int
    partners: int
    head: int = 0
    levels: int = 0

    @property
    def axes(self) -> dict[str, int]:
        """The length of each axis of `Tables`, by its letter."""
        return {
            "L": self.loops,
            "S": self.stores,
            "B": self.buffers,
            "D": self.dims,
            "P": self.partners,
            "C": len(COUNTS),
            "U": len(Usage._fields),
        }

    def rounded(self) -> "Bucket":
        """The next standard bucket. It wastes little, and yet similar sketches share it."""
        steps = Bucket(
            loops=2 if self.loops <= 16 else 4,
            stores=1 if self.stores <= 4 else 2,
            buffers=1,
            dims=2,
            partners=1,
            head=64,
            levels=4 if self.levels <= 32 else 16,
        )
        return self.multiples(steps)

    def multiples(self, steps: "Bucket") -> "Bucket":
        """Each size rounded up to a multiple of its step. A step of 0 leaves the size as it is."""
        return Bucket._make(math.ceil(size / step) * step if step else size for size, step in zip(self, steps))

    def holds(self, other: "Bucket") -> bool:
        """Whether the tables of `other` can be padded to this bucket."""
        return all(ours >= theirs for ours, theirs in zip(self, other))


def covering(buckets: Iterable[Bucket]) -> Bucket:
    """The smallest bucket that holds all of these."""
    return Bucket._make(max(sizes) for sizes in zip(*buckets))


class FieldPlace(NamedTuple):
    """Where a field lies among the cells. `dtype` is None for a varying field."""

    start: int
    stop: int
    shape: tuple[int, ...]
    fill: int
    dtype: str | None


class CellLayout(NamedTuple):
    """The place of each field among `size` cells. The first `varying` cells are those of the varying fields."""

    places: dict[str, FieldPlace]
    varying: int
    size: int

    def blank(self) -> np.ndarray:
        """Cells that hold nothing but padding."""
        fills = [place.fill for place in self.places.values()]
        sizes = [place.stop - place.start for place in self.places.values()]
        return np.repeat(fills, sizes).astype(np.int32)


_MARKERS: dict[str, Varying | Static] = {field.name: get_args(field.type)[1] for field in fields(Tables)}


@lru_cache(maxsize=1024)
def layout_of(bucket: Bucket) -> CellLayout:
    """Lay the fields of `Tables` out one after another, at the sizes of a bucket."""
    lengths = bucket.axes
    places = {}
    start = varying = 0
    for name, marker in _MARKERS.items():
        shape = tuple(lengths[axis] for axis in marker.axes)
        stop = start + math.prod(shape)
        if isinstance(marker, Varying):
            places[name] = FieldPlace(start, stop, shape, marker.fill, None)
            varying = stop
        else:
            places[name] = FieldPlace(start, stop, shape, 0, marker.dtype)
        start = stop
    return CellLayout(places, varying, size=start)


def padded(cells: np.ndarray, small: Bucket, large: Bucket) -> np.ndarray:
    """Move one nest's cells to a larger bucket.

    The cells may hold values or registers, since padding is 0 or 1 and those registers hold their own numbers.
    """
    if small.axes == large.axes:
        return cells
    blank, positions = _padding_plan(small, large)
    result = blank.astype(cells.dtype)
    result[positions] = cells
    return result


@lru_cache(maxsize=64)
def _padding_plan(small: Bucket, large: Bucket) -> tuple[np.ndarray, np.ndarray]:
    """The large bucket's blank cells, and the position among them of each cell of the small one."""
    layout = layout_of(large)
    numbers = np.arange(layout.size)
    positions = []
    for old, new in zip(layout_of(small).places.values(), layout.places.values()):
        field = numbers[new.start : new.stop].reshape(new.shape)
        corner = tuple(map(slice, old.shape))
        positions.append(field[corner].ravel())
    return layout.blank(), np.concatenate(positions)
