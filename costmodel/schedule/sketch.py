"""Sketches, written in Python or taken from a log, and the schedules that their knobs make."""

from __future__ import annotations

import numbers
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, SupportsFloat

import msgspec

from costmodel.graph.graph import Graph
from costmodel.graph.tensor import Operation, Tensor
from costmodel.hardware.target import Target, as_target
from costmodel.schedule import as_python
from costmodel.schedule import steps as step
from costmodel.schedule.arith.tape import Tape
from costmodel.schedule.program import KindName, ProgramTables
from costmodel.schedule.replay import replayed
from costmodel.schedule.stage import Iterator, Stage
from costmodel.schedule.state import State
from costmodel.schedule.steps import Annotation, Step
from costmodel.support.errors import CostModelError, suggestion

# Lowering is the layer above this one, so the two methods that need it find it by name when they are called.
_TABLES_OF = "costmodel.lowering.tabulation.tabulate:tables_of"
_NEST_TEXT = "costmodel.lowering.printing:nest_text"

StageLike = Stage | Tensor | Operation | str | int
"""A stage: its tensor, its name if no other has it, its current number, or what `cache_read` and the like return."""


class Knob(NamedTuple):
    """An open number of step `step`: a split's length or an unroll depth.

    `extent` is that of the loop being split, or None where it depends on other knobs.
    """

    name: str
    kind: Literal["tile", "unroll"]
    step: int
    extent: int | None


class Structure(NamedTuple):
    """An unchanging copy of a sketch. A sketch can take further steps, so caches use this as their key."""

    graph: Graph
    target: Target
    steps: tuple[Step, ...]


class Sketch:
    """A schedule whose numbers may be left open. Each verb appends one of Ansor's steps.

    Args:
        graph: what to compute.
        target: what it is compiled for, such as "llvm" or "cuda".
        steps: steps to start with, as a log holds them.

    Attributes:
        knobs: the numbers that are open, in the order in which the steps opened them.

    >>> from costmodel import Sketch, workload
    >>> sketch = Sketch(workload("matmul", n=64, m=64, k=64))
    >>> i, j, k = sketch.loops("matmul")
    >>> j0, j1 = sketch.split(j, "width")
    >>> sketch.reorder(i, j0, k, j1)
    >>> sketch.vectorize(j1)
    >>> sketch.schedule({"width": 8}).knobs
    (8,)
    """

    kind = KindName.LOOP_NESTS

    def __init__(self, graph: Graph, target: Target | str = "llvm", steps: Iterable[Step] = ()) -> None:
        self.graph = graph
        self.target = as_target(target)
        self.tape = Tape()
        self.state = State(graph, (), self.tape)
        self.knobs: list[Knob] = []
        self._splits: dict[Iterator, int] = {}
        for each in steps:
            self.apply(each)

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self.state.steps)

    @property
    def structure(self) -> Structure:
        return Structure(self.graph, self.target, self.steps)

    @property
    def name(self) -> str:
        return self.graph.key

    @property
    def least_knobs(self) -> dict[str, int]:
        """Each knob's least valid value: 1 for a tile, and 0 for an unroll depth."""
        return {knob.name: 1 if knob.kind == "tile" else 0 for knob in self.knobs}

    def tables(self) -> ProgramTables:
        """Lower the sketch. The tables serve for any values of the knobs."""
        return pkgutil.resolve_name(_TABLES_OF)(self)

    def schedule(self, knobs: Iterable[SupportsFloat] | Mapping[str, int] = ()) -> Schedule:
        """Give every knob a value.

        Args:
            knobs: whole numbers, in the order of `self.knobs` or by name.
        """
        names = [knob.name for knob in self.knobs]
        if isinstance(knobs, Mapping):
            for name in knobs:
                if name not in names:
                    raise CostModelError(f"This sketch has no knob {name!r}. {suggestion(name, names)}")
            knobs = [knobs[name] for name in names if name in knobs]
        values = [float(value) for value in knobs]
        if len(values) != len(names):
            raise CostModelError(f"This sketch has {len(names)} knobs {names}, but {len(values)} values were given.")
        for (name, least), value in zip(self.least_knobs.items(), values):
            if not value.is_integer() or value < least:
                raise CostModelError(f"The knob {name!r} is {value:g}. Give a whole number, at least 1 for a tile.")
        return Schedule(self.copy(), tuple(map(int, values)))

    def copy(self) -> Sketch:
        """A sketch that later steps on this one leave alone."""
        other = Sketch(self.graph, self.target, self.steps)
        other.knobs = list(self.knobs)
        return other

    def __reduce__(self) -> tuple[object, ...]:
        return Sketch, (self.graph, self.target, self.steps), {"knobs": self.knobs}

    def apply(self, new: Step, names: Sequence[str | None] = ()) -> None:
        """Append a step as a log spells it; `names` are for the knobs that it opens."""
        for name in names:
            if name in self.least_knobs:
                raise CostModelError(f"This sketch already has a knob {name!r}. Choose another name.")
        number = len(self.state.steps)
        stages = self.state.stages
        loops_before = list(stages[new.stage].loops) if new.stage < len(stages) else []
        self.state.apply(new)

        stage = self.state.stages[new.stage]
        opened = []
        if isinstance(new, step.Split):
            parts = stage.loops[new.loop : new.loop + len(new.lengths) + 1]
            self._splits.update(dict.fromkeys(parts, number))
            extent = loops_before[new.loop].size if number in self.state.notes else None
            sized = parts[1:] if new.inner_to_outer else parts
            for part, length in zip(sized, new.lengths):
                if length is None:
                    opened.append(Knob(f"{stage.name}.{part.name}", "tile", number, extent))
        elif isinstance(new, step.Pragma) and new.text == step.AUTO_UNROLL:
            opened.append(Knob(f"{stage.name}.unroll", "unroll", number, None))
        for knob, name in zip(opened, names or [None] * len(opened)):
            self._add_knob(knob._replace(name=name) if name else knob)

    def stage(self, stage: StageLike) -> Stage:
        """Find a stage by its tensor, name or number."""
        stages = self.state.stages
        if isinstance(stage, int):
            found = stages[stage : stage + 1]
        elif isinstance(stage, str):
            found = [each for each in stages if each.name == stage]
        else:
            found = [each for each in stages if each is stage or each.op is getattr(stage, "op", stage)]
        if len(found) != 1:
            names = ", ".join(f"{n} {each.name}" for n, each in enumerate(stages))
            raise CostModelError(f"{stage!r} names {len(found)} stages. Give a tensor or a number: {names}.")
        return found[0]

    def loops(self, stage: StageLike) -> list[Iterator]:
        """A stage's current loops, outermost first: at the start its spatial axes, then its reduction axes."""
        return list(self.stage(stage).loops)

    def split(self, loop: Iterator, *lengths: int | str | None, inner: bool = True) -> list[Iterator]:
        """Split a loop into nested ones.

        before                          after
        for i in 64:                    for i.0 in 8:
                                          for i.1 in 8:

        Args:
            loop: one of `self.loops(stage)`.
            *lengths: for each new loop but one, a number, a knob's name, or None for a knob. They need not divide.
            inner: whether the lengths are those of the inner loops, and not of the outer ones.

        Returns:
            The new loops, outermost first.
        """
        fixed: list[int | None] = []
        names = []
        for length in lengths:
            if length is None or isinstance(length, str):
                fixed.append(None)
                names.append(length)
            elif isinstance(length, numbers.Integral) and length > 0:
                fixed.append(int(length))
            else:
                raise CostModelError(
                    f"Cannot split by {lengths}. A length is a positive integer, a knob's name or None."
                )
        stage, at = self._locate(loop)
        self.apply(step.Split(stage, at, 0, tuple(fixed), int(inner)), names)
        return loop.stage.loops[at : at + len(lengths) + 1]

    def follow_split(self, loop: Iterator, like: Iterator, count: int) -> list[Iterator]:
        """Split a loop as an earlier one was split, so that one stage can be computed inside the other's tiles.

        Args:
            loop: the loop to split.
            like: any loop that the earlier split made.
            count: how many outer loops are to match that split's. The result has one loop more.
        """
        stage, at = self._locate(loop)
        self.apply(step.FollowSplit(stage, at, self._split_of(like), max(count, 1)))
        return loop.stage.loops[at : at + max(count, 1) + 1]

    def follow_fused_split(
        self, loop: Iterator, like: Sequence[Iterator], level: int, inner: bool = True
    ) -> list[Iterator]:
        """Split a loop in two, by a product of earlier splits' lengths, as a fetch into shared memory is.

        Args:
            loop: the loop to split.
            like: a loop from each earlier split.
            level: which length of each split is a factor, counted from 0.
            inner: whether the product is the inner loop's length, and not the outer one's.
        """
        stage, at = self._locate(loop)
        self.apply(step.FollowFusedSplit(stage, at, tuple(map(self._split_of, like)), level, int(inner)))
        return loop.stage.loops[at : at + 2]

    def reorder(self, *loops: Iterator) -> None:
        """Put these loops of one stage in this order, in the places that they hold between them.

        before                          after
        for i in 4:                     for j in 8:
          for j in 8:                     for i in 4:
        """
        stage, places = self._locate_all(loops)
        order = list(range(len(loops[0].stage.loops)))
        for place, old in zip(sorted(places), places):
            order[place] = old
        self.apply(step.Reorder(stage, tuple(order)))

    def fuse(self, *loops: Iterator, stage: StageLike | None = None) -> Iterator:
        """Fuse adjacent loops into one.

        before                          after
        for i in 4:                     for i@j in 32:
          for j in 8:

        Args:
            *loops: adjacent loops of one stage, outermost first.
            stage: if there are no loops, the stage that gets a new loop of extent 1.
        """
        if loops or stage is None:
            number, places = self._locate_all(loops)
        else:
            number, places = self._number(stage), []
        self.apply(step.Fuse(number, tuple(places)))
        return self.state.stages[number].loops[min(places, default=0)]

    def parallel(self, loop: Iterator) -> None:
        """Share the loop's iterations among a CPU's cores."""
        self.apply(step.Annotate(*self._locate(loop), Annotation.PARALLEL))

    def vectorize(self, loop: Iterator) -> None:
        """Run the loop's iterations as the lanes of a vector."""
        self.apply(step.Annotate(*self._locate(loop), Annotation.VECTORIZE))

    def unroll(self, loop: Iterator) -> None:
        """Write the loop out in full."""
        self.apply(step.Annotate(*self._locate(loop), Annotation.UNROLL))

    def bind(self, loop: Iterator, thread: str) -> None:
        """Give the loop to `blockIdx.x`, `threadIdx.x`, their `y` and `z`, or `vthread`."""
        if thread not in step.BINDINGS:
            raise CostModelError(f"Cannot bind a loop to {thread!r}. {suggestion(thread, step.BINDINGS)}")
        self.apply(step.Annotate(*self._locate(loop), step.BINDINGS[thread]))

    def auto_unroll(self, loop: Iterator, depth: int | str | None = None) -> None:
        """Within this loop, unroll innermost loops of up to `depth` statements in all. A name or None opens a knob."""
        if depth is None or isinstance(depth, str):
            self.apply(step.Pragma(*self._locate(loop), step.AUTO_UNROLL), [depth])
        else:
            self.apply(step.Pragma(*self._locate(loop), f"{step.AUTO_UNROLL}{depth}"))

    def pragma(self, loop: Iterator, text: str) -> None:
        """Mark the loop with one of TVM's pragmas."""
        self.apply(step.Pragma(*self._locate(loop), text))

    def storage_align(self, loop: Iterator, factor: int, offset: int = 0) -> None:
        """Pad the stride of this axis of the stage's buffer to `offset` more than a multiple of `factor`."""
        stage, at = self._locate(loop)
        axes = [loop.stage.roots[axis] for axis in loop.stage.definition.axis]
        if loop not in axes or factor < 1:
            raise CostModelError(
                f"Cannot align {loop!r} to {factor}. Give a spatial axis that is not yet split, and a positive factor."
            )
        self.apply(step.StorageAlign(stage, at, factor, offset))

    def compute_at(self, stage: StageLike, loop: Iterator) -> None:
        """Compute the stage at the top of that loop's body, and only the region that is read there.

        before                          after
        for i in 4:                     for i in 4:
          b[i] = 2 * a[i]                 b[i] = 2 * a[i]
        for i in 4:                       c[i] = b[i] + 1
          c[i] = b[i] + 1
        """
        self.apply(step.ComputeAt(self._number(stage), *self._locate(loop)))

    def compute_inline(self, stage: StageLike) -> None:
        """Write a stage's expression into its readers, so that it has no loops or buffer.

        before                          after
        for i in 4:                     for i in 4:
          b[i] = 2 * a[i]                 c[i] = 2 * a[i] + 1
        for i in 4:
          c[i] = b[i] + 1
        """
        self.apply(step.ComputeInline(self._number(stage)))

    def compute_root(self, stage: StageLike) -> None:
        """Compute the whole stage before its readers, undoing `compute_at` or `compute_inline`."""
        self.apply(step.ComputeRoot(self._number(stage)))

    def cache_read(self, stage: StageLike, scope: str, readers: Sequence[StageLike]) -> Stage:
        """Add a stage `name.scope` that copies this one, and that the readers read instead.

        before                          after
        for i in 4:                     for i in 4:
          c[i] = a[i] + 1                 a.shared[i] = a[i]
                                        for i in 4:
                                          c[i] = a.shared[i] + 1
        """
        number = self._number(stage)
        self.apply(step.CacheRead(number, scope, tuple(map(self._number, readers))))
        return self.state.stages[number + 1]

    def cache_write(self, stage: StageLike, scope: str = "local") -> Stage:
        """Add a stage `name.scope` that does this one's work; this one becomes a copy of it.

        before                          after
        for i in 4:                     for i in 4:
          c[i] = a[i] + 1                 c.local[i] = a[i] + 1
                                        for i in 4:
                                          c[i] = c.local[i]
        """
        number = self._number(stage)
        self.apply(step.CacheWrite(number, scope))
        return self.state.stages[number]

    def rfactor(self, loop: Iterator, position: int = 0) -> Stage:
        """Add a stage `name.rf` of partial reductions, in which this reduction loop is spatial axis `position`.

        before                          after
        for k.0 in 4:                   for k.1 in 8:
          for k.1 in 8:                   for k.0 in 4:
            s += a[k.0 * 8 + k.1]           s.rf[k.1] += a[k.0 * 8 + k.1]
                                        for k.1 in 8:
                                          s += s.rf[k.1]
        """
        stage, at = self._locate(loop)
        self.apply(step.Rfactor(stage, at, position))
        return self.state.stages[stage]

    def _add_knob(self, knob: Knob) -> None:
        taken = any(other.name == knob.name for other in self.knobs)
        self.knobs.append(knob._replace(name=f"{knob.name}#{len(self.knobs)}") if taken else knob)

    def _number(self, stage: StageLike) -> int:
        return self.state.stages.index(self.stage(stage))

    def _locate(self, loop: Iterator) -> tuple[int, int]:
        if not isinstance(loop, Iterator) or loop.stage not in self.state.stages or loop not in loop.stage.loops:
            raise CostModelError(f"{loop!r} is not a current loop of this sketch. Get them with sketch.loops(stage).")
        return self.state.stages.index(loop.stage), loop.stage.loops.index(loop)

    def _locate_all(self, loops: Sequence[Iterator]) -> tuple[int, list[int]]:
        found = [self._locate(loop) for loop in loops]
        if len({stage for stage, _ in found}) != 1 or len(set(found)) != len(found):
            raise CostModelError(f"Give distinct loops of one stage, not {list(loops)}.")
        return found[0][0], [place for _, place in found]

    def _split_of(self, loop: Iterator) -> int:
        if loop not in self._splits:
            raise CostModelError(f"{loop!r} was not made by `split`, so there is nothing to follow.")
        return self._splits[loop]

    def __repr__(self) -> str:
        return f"<sketch of {len(self.steps)} steps with knobs {[knob.name for knob in self.knobs]}>"


class Deferred(Protocol):
    """Many schedules held as arrays. It builds the sketch and the knobs of one only when they are asked for."""

    @property
    def family(self) -> Any: ...  # a `Family`, whose module imports this one
    def unpack(self, row: int) -> tuple[Sketch, tuple[int, ...]]: ...


@dataclass(frozen=True, eq=False)
class Schedule:
    """A sketch with its knobs. Printing it shows the loop nest. `Sketch.schedule` makes one, and checks the knobs.

    Attributes:
        sketch: the steps.
        knobs: a value for each of `sketch.knobs`.

    >>> import costmodel
    >>> graph = costmodel.workload("matmul", n=8, m=8, k=8)
    >>> sketch = costmodel.Sketch(graph)
    >>> outer, inner = sketch.split(sketch.loops("matmul")[0], "rows")
    >>> sketch.schedule({"rows": 4}).knobs
    (4,)
    """

    sketch: Sketch
    knobs: tuple[int, ...]
    origin: tuple[Deferred, int] | None = field(default=None, init=False, repr=False)
    """The arrays that hold a deferred schedule, and its row in them. None once its sketch has been built."""

    @classmethod
    def deferred(cls, source: Deferred, row: int) -> Schedule:
        """A schedule that is only a row of a family, until something reads its sketch or its knobs."""
        schedule = object.__new__(cls)
        object.__setattr__(schedule, "origin", (source, row))
        return schedule

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name in ("sketch", "knobs") and self.origin:
                source, row = self.origin
                sketch, knobs = source.unpack(row)
                vars(self).update(sketch=sketch, knobs=knobs, origin=None)
            return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[object, ...]:
        return Schedule, (self.sketch, self.knobs)

    @cached_property
    def state(self) -> State:
        return State(self.sketch.graph, step.fill_knobs(self.sketch.steps, self.knobs))

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """The steps as a log holds them."""
        notes = self.state.notes
        return tuple(
            msgspec.structs.replace(each, extent=notes[n]) if n in notes else each
            for n, each in enumerate(self.state.steps)
        )

    def replayed_graph(self) -> Graph:
        """The graph with the stages that `cache_read`, `cache_write` and `rfactor` add. It computes the same."""
        return replayed(self.state)

    def python(self, api: Literal["costmodel", "te"] = "costmodel") -> str:
        """The steps as Python source.

        Args:
            api: "costmodel" for calls on a `Sketch`, or "te" for calls on a schedule `s` of TVM's `te`.
        """
        if api == "te":
            return as_python.for_te(self.sketch.graph, self.steps)
        if api == "costmodel":
            return as_python.for_costmodel(self.sketch.graph, self.sketch.target, self.steps)
        raise CostModelError(f"Cannot write the steps for {api!r}. {suggestion(str(api), ['costmodel', 'te'])}")

    def __str__(self) -> str:
        return pkgutil.resolve_name(_NEST_TEXT)(self.state)
