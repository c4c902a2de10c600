"""Arithmetic on knobs that are still open, recorded for the extractor to replay as data."""

from __future__ import annotations

from collections import Counter

from costmodel.schedule.arith.scalar import Unknown, Value, less, limits, maximum

# The instructions. FMA is a * b + c, and CHOOSE a * b + (1 - a) * c. The last four give 0 or 1 at integers.
FMA, MIN, MAX, CEILDIV, CHOOSE, GATE, LESS, EQUAL, DIVIDES, KNOB = range(10)
_HUGE = 2**62


class Symbol:
    """One instruction's result, known to lie in `[low, high]`.

    It equals `scale` times the product of the symbols numbered `factors`, and is at most the product of `cap`.
    Those let lowering see that a tile split by its own lengths leaves outer loops of extent 1.
    """

    __slots__ = ("args", "arithmetic", "cap", "factors", "high", "inputs", "low", "number", "op", "scale", "sloped")

    def __init__(self, tape: Tape, op: int, args: tuple[Value, ...], low: int, high: int) -> None:
        self.arithmetic, self.op, self.args = tape, op, args
        self.low, self.high = low if low > -_HUGE else -_HUGE, high if high < _HUGE else _HUGE
        self.number, self.scale = len(tape.symbols), 1
        self.factors: tuple[int, ...] = (self.number,)
        self.cap: tuple[int, ...] | None = self.factors
        self.inputs: list[int] = []
        self.sloped: bool = op == KNOB  # depends on a knob other than through a flag that jumps
        for arg in args:
            if isinstance(arg, Symbol):
                self.inputs.append(arg.number)
                self.sloped |= arg.sloped and op < LESS
        tape.symbols.append(self)

    def __add__(self, other: Value) -> Value:
        if not other:
            return self
        for term, rest in ((self, other), (other, self)):
            if isinstance(term, Symbol) and term.op == FMA:
                a, b, c = term.args
                if not c or (isinstance(c, int) and isinstance(rest, int)):
                    return self.arithmetic.fma(a, b, c + rest)
        return self.arithmetic.fma(self, 1, other)

    def __mul__(self, other: Value) -> Value:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            scale, factors, cap = self.scale * other, self.factors, None
        else:
            assert isinstance(other, Symbol)
            scale, factors = self.scale * other.scale, tuple(sorted(self.factors + other.factors))
            cap = self.cap + other.cap if self.cap and other.cap else None
        if scale == 1 and len(factors) == 1:
            return self.arithmetic.symbols[factors[0]]
        product = self.arithmetic.products.get((scale, factors))
        if product is None:
            product = self.arithmetic.products[scale, factors] = self.arithmetic.fma(self, other, 0)
            if isinstance(product, Symbol):
                product.scale, product.factors, product.cap = scale, factors, cap
        return product

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self * -1

    def __sub__(self, other: Value) -> Value:
        if isinstance(other, int):
            return self + -other
        return 0 if other is self else self.arithmetic.fma(other, -1, self)

    def __rsub__(self, other: int) -> Value:
        return self.arithmetic.fma(self, -1, other)

    def __abs__(self) -> Value:
        return maximum(self, -self) if self.low < 0 else self


class Tape:
    """The instructions that lead from a sketch's knobs to every number in its tables. Equal ones are recorded once."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.knobs: list[Symbol] = []
        self.products: dict[tuple[int, tuple[int, ...]], Value] = {}
        self._known: dict[tuple[int, tuple[Value, ...]], Symbol] = {}

    @property
    def concrete(self) -> bool:
        return not self.knobs

    def knob(self, low: int) -> Symbol:
        self.knobs.append(Symbol(self, KNOB, (), low, _HUGE))
        return self.knobs[-1]

    def record(self, op: int, args: tuple[Value, ...], low: int, high: int) -> Value:
        if low == high and abs(low) < _HUGE:
            return low
        symbol = self._known.get((op, args))
        if symbol is None:
            symbol = self._known[op, args] = Symbol(self, op, args, low, high)
        return symbol

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        if b == 1 and not c:
            return a
        if (known := self._known.get((FMA, (a, b, c)))) is not None:
            return known
        (a0, a1), (b0, b1), (c0, c1) = limits(a), limits(b), limits(c)
        corners = (a0 * b0, a1 * b1) if a0 >= 0 <= b0 else sorted((a0 * b0, a0 * b1, a1 * b0, a1 * b1))
        return self.record(FMA, (a, b, c), corners[0] + c0, corners[-1] + c1)

    def minimum(self, a: Value, b: Value) -> Value:
        (a0, a1), (b0, b1) = limits(a), limits(b)
        if a1 <= b0 or b1 <= a0:
            return a if a1 <= b0 else b
        result = self.record(MIN, (a, b), min(a0, b0), min(a1, b1))
        if isinstance(result, Symbol):
            result.cap = b.cap if isinstance(b, Symbol) else a.cap  # type: ignore[union-attr]
        return result

    def maximum(self, a: Value, b: Value) -> Value:
        (a0, a1), (b0, b1) = limits(a), limits(b)
        if a0 >= b1 or b0 >= a1:
            return a if a0 >= b1 else b
        return self.record(MAX, (a, b), max(a0, b0), max(a1, b1))

    def ceildiv(self, a: Value, b: Value) -> Value:
        (a0, a1), b0, cap = limits(a), max(limits(b)[0], 1), None
        if isinstance(a, Symbol) and isinstance(b, Symbol) and a.cap and a0 > 0 and b.scale == 1:
            rest = Counter(a.cap)
            rest.subtract(b.factors)
            if min(rest.values()) >= 0 and not (cap := tuple(rest.elements())):
                return 1
        result = self.record(CEILDIV, (a, b), 1 if a0 > 0 else a0 // b0, max(-(-a1 // b0), 0))
        if cap and isinstance(result, Symbol):
            result.cap = cap
        return result

    def less(self, a: Value, b: Value) -> Value:
        (a0, a1), (b0, b1) = limits(a), limits(b)
        return self.record(LESS, (a, b), int(a1 < b0), int(a0 < b1))

    def equal(self, a: Value, b: Value) -> Value:
        (a0, a1), (b0, b1) = limits(a), limits(b)
        return self.record(EQUAL, (a, b), 0, int(a0 <= b1 and b0 <= a1))

    def divides(self, b: Value, a: Value) -> Value:
        return self.record(DIVIDES, (a, b), 0, 1)

    def nonzero(self, a: Unknown) -> Value:
        return a if (a.low, a.high) == (0, 1) else less(0, abs(a))

    def gate(self, a: Unknown) -> Value:
        return self.record(GATE, (a,), int(a.low > 1), int(a.high > 1))

    def choose(self, flag: Unknown, a: Value, b: Value) -> Value:
        (a0, a1), (b0, b1) = limits(a), limits(b)
        return self.record(CHOOSE, (flag, a, b), min(a0, b0), max(a1, b1))
