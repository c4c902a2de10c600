"""A lowered loop, and the loops that were fused into it."""

from __future__ import annotations

from costmodel.schedule.arith.scalar import Value, choose, equal, gate, less
from costmodel.schedule.choices import NO_PRAGMA
from costmodel.schedule.steps import BOUND, Annotation


class Digit:
    """The variable of a loop, or of one of the loops that were fused into it: `loop // below % extent`.

    Attributes:
        loop: The loop that counts it.
        extent: How many values it takes.
        below: The product of the extents that are fused inside it.
        above: The product of the extents that are fused outside it.
        fused: Whether it shares its loop with other digits.
        present: The flag that it takes more than one value.
        live: The same flag, with a slope between the extents 1 and 2.
        rank: A key that grows from the outermost digit of a nest inwards.
        origin: The same digit of the loop's `origin`.
        key: A key that is equal for digits that differ only in which nest they belong to.
    """

    __slots__ = ("above", "below", "extent", "fused", "key", "live", "loop", "loops", "origin", "present", "rank")

    def __init__(
        self, loop: Loop, extent: Value, below: Value, above: Value, position: int, origin: Digit | None = None
    ) -> None:
        self.loop = loop
        self.loops = (loop,)
        self.extent = extent
        self.below = below
        self.above = above
        self.fused = below != 1 or above != 1
        self.present = less(1, extent)
        self.live = gate(extent)
        self.rank = (loop.depth, position)
        self.origin = origin or self
        self.key = (loop.depth, position, extent, below, above)

    @property
    def position(self) -> int:
        """Its place among the digits of its loop, outermost first."""
        return self.rank[1]

    def bounds(self, depth: int) -> tuple[Value, Value]:
        """The least and greatest value while the loops from `depth` inwards run, and those outside stay at 0."""
        return 0, self.extent - 1 if self.loop.depth >= depth else 0


class Loop:
    """A loop of a nest, which runs from 0 up to `extent`.

    In a family, a stage may lie inside a loop for some of the schedules only. The stage then sees a copy of that loop,
    whose extent is 1 for the other schedules.

    Attributes:
        annotation: The number of its `Annotation`, which may differ among the schedules of a family.
        kind: That annotation if all the schedules share it, as they do any binding to threads; or else `SERIAL`.
        real: False if the loop is known to have extent 1 and is not bound to a thread.
        depth: The number of real loops around it.
        unroll: The depth of the unroll pragma on it, if it has one.
        concrete: Whether its nest has no unknown numbers.
        origin: The loop that this one is a copy of, or else the loop itself.
        encloses: The flag that this copy lies around the stage that sees it.
    """

    __slots__ = (
        "_copies", "_digits", "annotation", "concrete", "depth", "encloses", "extent", "kind", "name", "origin",
        "real", "reduce", "unroll",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        extent: Value,
        annotation: Value,
        reduce: bool,
        unroll: Value | None,
        depth: int,
        concrete: bool,
    ) -> None:
        kind = Annotation(annotation) if isinstance(annotation, int) else Annotation.SERIAL
        self.name = name
        self.extent = extent
        self.annotation = annotation
        self.kind = kind
        self.reduce = reduce
        self.real = extent != 1 or kind in BOUND
        self.depth = depth
        self.unroll = None if kind in BOUND else unroll  # TVM drops a pragma on a bound loop.
        self.concrete = concrete
        self.origin: Loop = self
        self.encloses: Value = 1
        self._copies: dict[tuple[Value, int], Loop] = {}
        self._digits: dict[Digit, Digit | None] = {}

    def is_kind(self, kind: Annotation) -> Value:
        """The flag that it has this annotation."""
        return equal(self.annotation, kind)

    def around(self, encloses: Value, depth: int) -> Loop:
        """A copy of this loop that lies at `depth` around another stage, where the flag `encloses` is set."""
        if encloses == 1 and depth == self.depth:
            return self
        if (encloses, depth) not in self._copies:
            unroll = None if self.unroll is None else choose(encloses, self.unroll, NO_PRAGMA)
            extent = choose(encloses, self.extent, 1)
            copy = Loop(self.name, extent, self.annotation, self.reduce, unroll, depth, self.concrete)
            copy.origin = self
            copy.encloses = encloses
            self._copies[encloses, depth] = copy
        return self._copies[encloses, depth]

    def digit(self, like: Digit) -> Digit | None:
        """This copy's counterpart of a digit of another copy of the loop. None if it is always 0 here."""
        origin = like.origin
        if self.origin is self:
            return origin
        if origin not in self._digits:
            extent = choose(self.encloses, origin.extent, 1)
            if extent == 1:
                self._digits[origin] = None
            else:
                self._digits[origin] = Digit(self, extent, origin.below, origin.above, origin.position, origin)
        return self._digits[origin]
