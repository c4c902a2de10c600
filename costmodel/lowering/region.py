"""Bound inference: the range of a producer that its readers need, while some loops stay fixed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from costmodel.graph.ir.expr import Binary, Cast, Const, Expr, Var
from costmodel.lowering.index import ZERO, Index, Part, Term, constant, widen
from costmodel.lowering.loops import Digit, Loop
from costmodel.schedule.arith.scalar import (
    Value,
    ceildiv,
    choose,
    divides,
    equal,
    less,
    lowest,
    maximum,
    minimum,
    nonzero,
)

Fixed = Mapping[Loop, Loop]
"""The loops around a producer, each under its `origin`."""


class Span(NamedTuple):
    """The `size` integers from `start` on. Where the true size varies with the fixed loops, this is its largest."""

    start: Index
    size: Value

    def plus(self, other: Span) -> Span:
        size = other.size if self.size == 1 else self.size + (other.size - 1)
        return Span(self.start + other.start, size)

    def times(self, scale: Value) -> Span:
        back = minimum(scale, 0) * (self.size - 1)
        return Span((self.start * scale).shifted(back), widen(1, abs(scale), self.size))

    def divided(self, by: Value, modulo: bool) -> Span:
        quotient, remainder = self.start.divmod(by)
        if self.size == 1:
            return Span(remainder if modulo else quotient, 1)
        rest = self.start.separate(by)[1]
        low, high = rest.bounds()
        offset = choose(less(low, 0), by - 1, minimum(high, by - 1))
        aligned = divides(self.size, by) * divides(self.size, rest.constant)
        for term, c in rest.terms.items():
            aligned = aligned * (1 - (1 - divides(self.size, c)) * nonzero(term.live))
        count = choose(aligned, 1, ceildiv(offset + self.size, by))
        if not modulo:
            return Span(quotient, count)
        within = less(count, 2)
        return Span(remainder * within, choose(within, self.size, by))

    def clipped(self, extent: Value) -> Span:
        """All of a dimension, if this span always covers it and more."""
        if covers := less(extent, self.size):
            low, high = self.start.bounds()
            covers = covers * less(high, 1) * less(extent - 1, low + self.size)
        return Span(self.start * (1 - covers), choose(covers, extent, self.size)) if covers else self

    @property
    def parts(self) -> set[Term]:
        """The quotients and remainders in its start."""
        return {term for term in self.start.terms if isinstance(term, Part)}

    def union(self, other: Span) -> Span:
        """Terms that both starts share stay; the others are widened to their whole range."""
        if self.start is other.start:
            return Span(self.start, maximum(self.size, other.size))
        terms = {term: c * equal(c, other.start.terms.get(term, 0)) for term, c in self.start.terms.items()}
        common = Index({term: c for term, c in terms.items() if c})
        (a0, a1), (b0, b1) = (self.start - common).bounds(), (other.start - common).bounds()
        low = minimum(a0, b0)
        return Span(common.shifted(low), maximum(a1 + self.size, b1 + other.size) - low)


def relax(index: Index, fixed: Fixed) -> Span:
    """The values of `index` while every loop but the `fixed` ones runs."""
    moving = [term for term in index.terms if not all(fixed.get(loop.origin) is loop for loop in term.loops)]
    if not moving:
        return Span(index, 1)
    staying: dict[Term, Value] = {term: c for term, c in index.terms.items() if term not in moving}
    size: Value = 1
    offset = index.constant
    for digit in sorted((term for term in moving if isinstance(term, Digit)), key=lambda d: d.rank, reverse=True):
        c, extent = index.terms[digit], digit.extent
        if around := fixed.get(digit.loop.origin):  # it stays for the schedules in which it encloses the producer
            extent = choose(around.encloses, 1, extent)
            if own := around.digit(digit):
                staying[own] = c
        size = widen(size, abs(c), extent)
        if lowest(c) < 0:
            offset = offset + minimum(c, 0) * (extent - 1)
    span = Span(Index(staying, offset) if staying else constant(offset), size)
    for part in moving:
        if isinstance(part, Part):
            span = span.plus(relax(part.base, fixed).divided(part.by, part.modulo).times(index.terms[part]))
    return span


def span_of(node: Expr, axes: Mapping[Any, Span]) -> Span | None:
    """The values of an index expression, from those of its axes; None if it is not quasi-affine."""
    if isinstance(node, Var):
        return axes.get(node)
    if isinstance(node, Const):
        return Span(constant(node.value), 1) if isinstance(node.value, int) else None
    if isinstance(node, Cast) and node.dtype in ("int32", "int64"):
        return span_of(node.args[0], axes)
    if not isinstance(node, Binary):
        return None
    a, b = (span_of(arg, axes) for arg in node.args)
    if a is None or b is None:
        return None
    left, right = node.args
    if node.op in ("+", "-"):
        return a.plus(b if node.op == "+" else b.times(-1))
    if node.op == "*":
        return (
            a.times(right.value)
            if isinstance(right, Const)
            else b.times(left.value)
            if isinstance(left, Const)
            else None
        )
    if node.op in ("//", "%") and isinstance(right, Const) and right.value > 0:
        return a.divided(right.value, node.op == "%")
    return None


def whole(extent: Value) -> Span:
    return Span(ZERO, extent)
