"""A lowered loop nest. Its numbers are ints for one schedule, and may be unknown for a sketch or a family."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from costmodel.graph.expressions.expr import Axis, Expr
from costmodel.graph.tensor import Operation
from costmodel.lowering.index import ZERO, Digit, Index, constant, index_of
from costmodel.lowering.region import Fixed, Span, relax, whole
from costmodel.schedule.choices import NO_PRAGMA
from costmodel.schedule.integers.scalar import Value, choose, minimum
from costmodel.schedule.stage import Stage
from costmodel.schedule.steps import BOUND, THREADS, Kind


class Loop:
    """Runs from 0 to `extent`. Blocks in `attached` come first in its body.

    It is `real` unless it is known to have extent 1 and is not bound to a thread; `depth` counts the real loops around
    it. `unroll` is the depth of the unroll pragma on it, if any.
    It is `folded` if its nest has no unknown numbers.

    In a family, a stage lies inside a loop for some schedules only. It then sees a copy of that loop, its `origin`,
    whose extent is 1 wherever the flag `encloses` is 0.
    """

    __slots__ = (
        "_copies", "_digits", "attached", "depth", "encloses", "extent", "folded", "kind", "name", "origin", "real",
        "reduce", "unroll",
    )  # fmt: skip

    def __init__(
        self, name: str, extent: Value, kind: Kind, reduce: bool, unroll: Value | None, depth: int, folded: bool
    ) -> None:
        self.folded = folded
        self.name, self.extent, self.kind, self.reduce, self.depth = name, extent, kind, reduce, depth
        self.real = extent != 1 or kind in BOUND
        self.unroll = None if kind in BOUND else unroll  # TVM drops a pragma on a bound loop
        self.attached: list[Block] = []
        self.origin: Loop = self
        self.encloses: Value = 1
        self._copies: dict[tuple[Value, int], Loop] = {}
        self._digits: dict[Digit, Digit | None] = {}

    def around(self, encloses: Value, depth: int) -> Loop:
        """This loop as the one at `depth` around another stage, where the flag `encloses` is set."""
        if encloses == 1 and depth == self.depth:
            return self
        if (encloses, depth) not in self._copies:
            unroll = None if self.unroll is None else choose(encloses, self.unroll, NO_PRAGMA)
            copy = Loop(self.name, choose(encloses, self.extent, 1), self.kind, self.reduce, unroll, depth, self.folded)
            copy.origin, copy.encloses = self, encloses
            self._copies[encloses, depth] = copy
        return self._copies[encloses, depth]

    def digit(self, like: Digit) -> Digit | None:
        """A digit of another copy of this loop, as one of this copy; None if it is always 0 here."""
        origin = like.origin
        if self.origin is self:
            return origin
        if origin not in self._digits:
            extent = choose(self.encloses, origin.extent, 1)
            own = None if extent == 1 else Digit(self, extent, origin.below, origin.above, origin.rank[1], origin)
            self._digits[origin] = own
        return self._digits[origin]


@dataclass(frozen=True, slots=True)
class Guard:
    """`index < bound` or, if `lower`, `index >= bound`; where the flag `active` is 0 it always holds.

    One that is `reduce` holds back a reduction's update, but not its initial store.
    """

    index: Index
    bound: Value
    lower: bool
    reduce: bool
    active: Value


@dataclass(eq=False)
class Block:
    """One stage: inside the loops `outer` it allocates `region` of its tensors, and fills that with `loops`.

    `op` is the stage's definition after inlining. `values` gives each axis as an index into the whole tensor, and
    `offsets` each axis counted from the start of its range.
    `implied` are guards that TVM also emits, though `guards` imply them.
    `widened` is set if its readers' spans start at different quotients or remainders, which `region` covers whole.
    """

    stage: Stage
    op: Operation
    scope: str
    outer: list[Loop]
    region: list[Span]
    loops: list[Loop] = field(default_factory=list)
    values: dict[Axis, Index] = field(default_factory=dict)
    offsets: dict[Axis, Index] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    implied: list[Guard] = field(default_factory=list)
    widened: bool = False
    _indices: dict[Expr, Index | None] = field(default_factory=dict)

    def index(self, node: Expr) -> Index | None:
        """An integer expression of the body in terms of loops; None if it is not quasi-affine."""
        return index_of(node, self.values, self._indices)

    def spans(self, fixed: Fixed) -> dict[Axis, Span]:
        """The values that each axis takes, within the guards, while all loops but the `fixed` ones run."""
        running = fixed.keys().isdisjoint(self.loops)
        ranges = dict(zip(self.op.axis, self.region))
        spans = {}
        for axis, offset in self.offsets.items():
            start, size = ranges.get(axis) or (constant(axis.start), self.stage.domain[axis])
            own = whole(size) if running else relax(offset, fixed)
            own = own if running else Span(own.start, minimum(size, own.size))
            spans[axis] = own if start is ZERO else relax(start, fixed).plus(own)
        for axis, value in self.values.items():
            if axis not in spans:  # a reduction axis that rfactor replaced
                spans[axis] = relax(value, fixed).clipped(axis.extent)
        return spans

    @property
    def cross_thread(self) -> bool:
        """Threads share the reduction: each reduces its part, then they combine."""
        return any(loop.reduce and loop.kind in THREADS for loop in self.loops)

    @property
    def first_reduction(self) -> int:
        """The position in `loops` before which a reduction stores its initial value."""
        return next((n for n, loop in enumerate(self.loops) if loop.reduce), len(self.loops))


@dataclass(eq=False)
class Nest:
    """`blocks` holds every stage that has loops of its own, by its operation, in the order of the stages.

    A family's nest has no one order of stores, and leaves `Loop.attached` empty.
    """

    blocks: dict[Operation, Block]

    @property
    def roots(self) -> list[Block]:
        return [block for block in self.blocks.values() if not block.outer]

    def stores(self, roots: list[Block] | None = None) -> Iterator[tuple[Block, bool]]:
        """Every store statement in program order, as its block and whether it is a reduction's initial store."""
        for block in self.roots if roots is None else roots:
            cut = block.first_reduction
            yield from self.stores([child for loop in block.loops[:cut] for child in loop.attached])
            if block.op.reducer and not block.cross_thread:
                yield block, True
            yield from self.stores([child for loop in block.loops[cut:] for child in loop.attached])
            yield block, False
