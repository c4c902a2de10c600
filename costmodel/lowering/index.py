"""Indices as sums of terms over loops, simplified as TVM simplifies them.

Whether a term survives can depend on a knob, so both outcomes are kept, each with a flag in its coefficient.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from costmodel.graph.ir.dtypes import is_float
from costmodel.graph.ir.expr import Binary, Cast, Const, Expr, Var
from costmodel.lowering.loops import Digit, Loop
from costmodel.schedule.arith.scalar import Value, ceildiv, choose, divides, floordiv, less, lowest, maximum, minimum


class Part:
    """A term of an index: `base // by`, or with `modulo` set, `base % by`."""

    __slots__ = ("base", "by", "key", "loops", "modulo")
    live = present = 1

    def __init__(self, base: Index, by: Value, modulo: bool) -> None:
        self.base, self.by, self.modulo, self.loops = base, by, modulo, base.loops()
        self.key = (base.key, by, modulo)

    def bounds(self, depth: int) -> tuple[Value, Value]:
        low, high = self.base.bounds(depth)
        if self.modulo:
            inside = (1 - less(low, 0)) * less(high, self.by) if low else 0
            return inside * low, choose(less(low, 0), self.by - 1, minimum(high, self.by - 1))
        return floordiv(low, self.by), ceildiv(high + 1, self.by) - 1


Term = Digit | Part


class Index:
    """An index as a linear form, `constant + sum(coefficient * term)`. Treat it as immutable."""

    __slots__ = ("_bounds", "_memo", "constant", "terms")

    def __init__(self, terms: dict[Term, Value], constant: Value = 0) -> None:
        self.terms, self.constant = terms, constant
        self._bounds: dict[int, tuple[Value, Value]] = {}
        self._memo: dict[Any, Any] | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        """A key that is equal for indices that differ only in which nest their loops belong to."""
        return (self.constant, *[(term.key, c) for term, c in self.terms.items()])

    @property
    def memo(self) -> dict[Any, Any]:
        """Room for results that follow from `key` alone. A log's schedules repeat their indices, and share these."""
        if self._memo is None:
            concrete = all(term.loops[0].concrete for term in self.terms if term.loops) and isinstance(
                self.constant, int
            )
            self._memo = _shared_memo(self.key) if concrete else {}
        return self._memo

    def __add__(self, other: Index) -> Index:
        if other is ZERO or self is ZERO:
            return self if other is ZERO else other
        terms = self.terms.copy()
        for term, coefficient in other.terms.items():
            if total := terms.pop(term, 0) + coefficient:
                terms[term] = total
        return Index(terms, self.constant + other.constant)

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __mul__(self, scale: Value) -> Index:
        if scale == 1 or self is ZERO:
            return self
        return Index({term: c * scale for term, c in self.terms.items()}, self.constant * scale) if scale else ZERO

    def shifted(self, by: Value) -> Index:
        return Index(self.terms, self.constant + by) if by else self

    def loops(self) -> tuple[Loop, ...]:
        return tuple({loop: None for term in self.terms for loop in term.loops})

    def bounds(self, depth: int = 0) -> tuple[Value, Value]:
        """The least and greatest value while the loops from `depth` inwards run, and those outside stay at 0."""
        if not self.terms:
            return self.constant, self.constant
        if depth not in self._bounds:
            low = high = self.constant
            for term, c in self.terms.items():
                a, b = term.bounds(depth)
                if lowest(c) >= 0:
                    low, high = low + c * a, high + c * b
                else:
                    low, high = low + minimum(c * a, c * b), high + maximum(c * a, c * b)
            self._bounds[depth] = low, high
        return self._bounds[depth]

    def separate(self, by: Value) -> tuple[Index, Index]:
        """Split the index as `whole * by + rest`, where `whole` takes the terms that `by` divides."""
        whole: dict[Term, Value] = {}
        rest: dict[Term, Value] = {}
        for term, c in self.terms.items():
            if flag := divides(by, c):
                whole[term] = flag * ceildiv(c, by)
            if flag != 1:
                rest[term] = (1 - flag) * c
        carried = floordiv(self.constant, by)
        return Index(whole, carried), Index(rest, self.constant - carried * by)

    def divmod(self, by: Value, guarded: Value = 0) -> tuple[Index, Index]:
        """Floor division and remainder. Where the flag `guarded` is set, a guard keeps the value below `by`."""
        if by == 1:
            return self, ZERO
        whole, rest = self.separate(by)
        low, high = rest.bounds()
        wraps = maximum(less(low, 0), less(by - 1, high)) * (1 - guarded)
        if not wraps:
            return whole, rest
        quotient, remainder = (Index({Part(rest, by, modulo): wraps}) for modulo in (False, True))
        return whole + quotient, rest * (1 - wraps) + remainder


@lru_cache(maxsize=1 << 15)
def _shared_memo(key: tuple[Any, ...]) -> dict[Any, Any]:
    return {}


ZERO = Index({})


def constant(value: Value) -> Index:
    return Index({}, value) if value else ZERO


def index_of(node: Expr, values: Mapping[Any, Index], memo: dict[Expr, Index | None]) -> Index | None:
    """An integer expression over axes, as an index over loops; None if it is not quasi-affine."""
    if isinstance(node, Var):
        return values.get(node)
    if node not in memo:
        memo[node] = None if is_float(node.dtype) else _convert(node, values, memo)
    return memo[node]


def _convert(node: Expr, values: Mapping[Any, Index], memo: dict[Expr, Index | None]) -> Index | None:
    if isinstance(node, Const):
        return constant(node.value)
    if isinstance(node, Cast) and node.dtype in ("int32", "int64"):
        return index_of(node.args[0], values, memo)
    if not isinstance(node, Binary) or node.op not in ("+", "-", "*", "//", "%"):
        return None
    left, right = node.args
    if node.op == "*" and isinstance(left, Const):
        left, right = right, left
    a = index_of(left, values, memo)
    if a is None:
        return None
    if node.op in ("+", "-"):
        b = index_of(right, values, memo)
        return None if b is None else a + b if node.op == "+" else a - b
    if not isinstance(right, Const):
        return None
    if node.op == "*":
        return a * right.value
    return a.divmod(right.value)[node.op == "%"] if right.value > 0 else None


def widen(size: Value, coefficient: Value, extent: Value) -> Value:
    """The length of a range of `size` elements, once repeated `extent` times, `coefficient` apart."""
    return size * extent if coefficient == size else size + coefficient * (extent - 1)
