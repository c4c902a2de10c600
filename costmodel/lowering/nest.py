"""A lowered loop nest. Its numbers are ints for one schedule, and may be unknown for a sketch or a family."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from costmodel.graph.ir.expr import Axis, Expr
from costmodel.graph.tensor import Operation
from costmodel.lowering.index import ZERO, Index, constant, index_of
from costmodel.lowering.loops import Loop
from costmodel.lowering.region import Fixed, Span, relax, whole
from costmodel.schedule.arith.scalar import Value, minimum
from costmodel.schedule.stage import Stage
from costmodel.schedule.steps import THREADS


@dataclass(frozen=True, slots=True)
class Guard:
    """A condition on a store.

    Attributes:
        lower: Whether the condition is `index >= bound`. Otherwise it is `index < bound`.
        reduce: Whether it holds back only a reduction's update, and not its initial store.
        active: The flag that the condition can fail.
    """

    index: Index
    bound: Value
    lower: bool
    reduce: bool
    active: Value


@dataclass(eq=False)
class LoweredStage:
    """A stage with its bounds inferred. Inside the loops `outer`, it allocates `region` and fills that with `loops`.

    Attributes:
        op: The stage's definition, with the inlined stages substituted.
        scope: The memory that holds the region.
        values: The value of each axis, as an index into the whole tensor.
        offsets: The value of each axis, counted from the start of its range.
        implied: Guards that TVM also emits, although `guards` imply them.
        widened: Whether the readers' spans start at different quotients or remainders, which the region covers whole.
        attached: The stages that are computed at each of its loops, first in the loop's body.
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
    attached: dict[Loop, list[LoweredStage]] = field(default_factory=dict)
    _indices: dict[Expr, Index | None] = field(default_factory=dict)

    def computed_at(self, *loops: Loop) -> list[LoweredStage]:
        """The stages that are computed at these of its loops, in the order of the program."""
        return [stage for loop in loops for stage in self.attached.get(loop, ())]

    def index(self, node: Expr) -> Index | None:
        """An integer expression of the body, as an index over loops. None if it is not quasi-affine."""
        return index_of(node, self.values, self._indices)

    def spans(self, axes: Iterable[Axis], fixed: Fixed) -> dict[Axis, Span]:
        """The values that each of these axes takes, within the guards, while all loops but the `fixed` ones run."""
        return {axis: self._span(axis, fixed) for axis in axes if axis in self.values}

    def _span(self, axis: Axis, fixed: Fixed) -> Span:
        if axis not in self.offsets:  # It is a reduction axis that rfactor replaced.
            return relax(self.values[axis], fixed).clipped(axis.extent)
        if axis.reduce:
            start, size = constant(axis.start), self.stage.domain[axis]
        else:
            start, size = dict(zip(self.op.axis, self.region))[axis]
        if fixed.keys().isdisjoint(self.loops):
            offsets = whole(size)
        else:
            unguarded = relax(self.offsets[axis], fixed)
            offsets = Span(unguarded.start, minimum(size, unguarded.size))
        return offsets if start is ZERO else relax(start, fixed).plus(offsets)

    @cached_property
    def cross_thread(self) -> bool:
        """Whether threads share the reduction, so that each reduces its own part and they then combine the results."""
        return any(loop.reduce and loop.kind in THREADS for loop in self.loops)

    @property
    def first_reduction(self) -> int:
        """The position in `loops` before which a reduction stores its initial value."""
        return next((n for n, loop in enumerate(self.loops) if loop.reduce), len(self.loops))


class NestStore(NamedTuple):
    """A store statement of a nest. It is either a reduction's `initial` store, or the stage's update."""

    stage: LoweredStage
    initial: bool


@dataclass(eq=False)
class Nest:
    """A lowered loop nest: every stage that has loops of its own, by its operation, with producers first.

    The nest of a family has no one order of stores, so it leaves `LoweredStage.attached` empty.
    """

    stages: dict[Operation, LoweredStage]

    @property
    def roots(self) -> list[LoweredStage]:
        """The stages that lie inside no other."""
        return [stage for stage in self.stages.values() if not stage.outer]

    def stores(self) -> Iterator[NestStore]:
        """Every store statement, in the order of the program."""
        return _stores(self.roots)


def _stores(stages: list[LoweredStage]) -> Iterator[NestStore]:
    for stage in stages:
        first_reduction = stage.first_reduction
        yield from _stores(stage.computed_at(*stage.loops[:first_reduction]))
        if stage.op.reducer and not stage.cross_thread:
            yield NestStore(stage, initial=True)
        yield from _stores(stage.computed_at(*stage.loops[first_reduction:]))
        yield NestStore(stage, initial=False)
