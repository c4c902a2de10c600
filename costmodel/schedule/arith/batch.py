"""Arithmetic on the knobs of many schedules at once, so that one lowering serves them all."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np

from costmodel.schedule.arith.scalar import LARGEST, Value, saturated

_LONGEST_HASHED = 512
"""Up to this length, hashing a vector's bytes is quicker than taking a weighted sum of it."""

_FLOAT64_BYTES = 8

_Operand: TypeAlias = np.ndarray | float
_Function: TypeAlias = Callable[[_Operand, _Operand], np.ndarray]


class Vector:
    """An integer for each schedule of a batch, not the same for all. They are float64, and so exact up to 2^53."""

    __slots__ = ("_low", "arithmetic", "values")

    def __init__(self, batch: Vectors, values: np.ndarray) -> None:
        self.arithmetic = batch
        self.values = values
        self._low: int | None = None

    @property
    def low(self) -> int:
        if self._low is None:
            self._low = int(self.values[self.values.argmin()])  # quicker than `min` on short arrays
        return self._low

    @property
    def high(self) -> int:
        return int(self.values.max())

    def __add__(self, other: Value) -> Value:
        return self.arithmetic.apply(np.add, self, other) if other else self

    def __sub__(self, other: Value) -> Value:
        return self.arithmetic.apply(np.subtract, self, other) if other else self

    def __rsub__(self, other: int) -> Value:
        return self.arithmetic.apply(np.subtract, other, self)

    def __mul__(self, other: Value) -> Value:
        if not other:
            return 0
        if other == 1:
            return self
        if other == -1:
            return -self
        return self.arithmetic.apply(np.multiply, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return 0 - self

    def __abs__(self) -> Value:
        return self.arithmetic.maximum(self, -self) if self.low < 0 else self


class Vectors:
    """Arithmetic on vectors that have a number for each schedule. `knobs` is `[schedule, knob]`.

    A result that is the same for every schedule becomes an int, and equal vectors are one object. So lowering drops
    the loops, terms and guards that none of these schedules has.

    >>> batch = Vectors(np.array([[2, 6], [3, 4]]))
    >>> a, b = batch.knob(1), batch.knob(1)
    >>> a * b, (a + b).values.tolist()
    (12, [8.0, 7.0])
    """

    def __init__(self, knobs: np.ndarray) -> None:
        self.size = len(knobs)
        self.concrete = self.size == 1
        self._knobs = iter(np.ascontiguousarray(knobs.T, np.float64))
        self._weights = _random_weights(self.size.bit_length())[: self.size]
        self._by_fingerprint: dict[float | bytes, Vector] = {}
        self._results: dict[tuple[_Function | Value, Value, Value], Value] = {}

    def knob(self, low: int) -> Value:
        return self.value(next(self._knobs))

    def value(self, array: np.ndarray) -> Value:
        """The value of an array that has a whole number or a boolean for each schedule."""
        values = array.astype(np.float64, copy=False)
        data = values.tobytes()
        if data[_FLOAT64_BYTES:] == data[:-_FLOAT64_BYTES]:  # each number equals the next
            return int(values[0])
        fingerprint = data if self.size <= _LONGEST_HASHED else values.dot(self._weights)
        vector = self._by_fingerprint.get(fingerprint)
        if vector is None or (fingerprint is not data and vector.values.tobytes() != data):
            vector = Vector(self, values)
            self._by_fingerprint[fingerprint] = vector
        return vector

    def apply(self, function: _Function, a: Value, b: Value) -> Value:
        """Apply a NumPy function to two values, unless its result is already known."""
        key = (function, a, b)
        result = self._results.get(key)
        if result is None:
            # Lowering spends a fifth of its time here, so `_operand` is written out.
            left = a.values if type(a) is Vector else float(a)  # type: ignore[arg-type]
            right = b.values if type(b) is Vector else float(b)  # type: ignore[arg-type]
            result = self.value(function(left, right))
            self._results[key] = result
        return result

    def minimum(self, a: Value, b: Value) -> Value:
        return self.apply(np.minimum, a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.apply(np.maximum, a, b)

    def ceildiv(self, a: Value, b: Value) -> Value:
        return self.apply(_ceildiv, a, b)

    def less(self, a: Value, b: Value) -> Value:
        return self.apply(np.less, a, b)

    def equal(self, a: Value, b: Value) -> Value:
        return self.apply(np.equal, a, b)

    def divides(self, divisor: Value, a: Value) -> Value:
        return self.apply(_divides, divisor, a)

    def nonzero(self, a: Value) -> Value:
        return self.apply(np.not_equal, a, 0)

    def gate(self, a: Value) -> Value:
        return self.less(1, a)

    def choose(self, flag: Value, a: Value, b: Value) -> Value:
        key = (flag, a, b)
        result = self._results.get(key)
        if result is None:
            result = self.value(np.where(_operand(flag), _operand(a), _operand(b)))
            self._results[key] = result
        return result

    def table(self, values: list[Value]) -> np.ndarray:
        """The values as a float32 array `[value, schedule]`, capped at `LARGEST`."""
        table = np.empty((len(values), self.size), np.float32)
        constants = [saturated(value) if isinstance(value, int) else 0 for value in values]
        table[:] = np.array(constants, np.float32)[:, None]
        with np.errstate(over="ignore"):
            for row, value in enumerate(values):
                if isinstance(value, Vector):
                    table[row] = value.values
        return table.clip(-float(LARGEST), float(LARGEST), out=table)


def _operand(value: Value) -> _Operand:
    return value.values if type(value) is Vector else float(value)  # type: ignore[arg-type]


def _ceildiv(a: _Operand, b: _Operand) -> np.ndarray:
    return np.ceil(a / b) + 0.0  # turns -0.0 into 0.0, since their bytes differ


def _divides(divisor: _Operand, a: _Operand) -> np.ndarray:
    return np.floor(a / divisor) * divisor == a


@cache
def _random_weights(bits: int) -> np.ndarray:
    return np.random.default_rng(0).random(1 << bits)
