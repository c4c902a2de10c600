"""Arithmetic on the knobs of many schedules at once, so that one lowering serves them all."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from costmodel.schedule.arith.scalar import LARGEST, Value

_SHORT = 256
"""Up to this length a vector's bytes are quicker to hash than its weighted sum is to make."""


class Vector:
    """An integer for each schedule of a batch, not the same for all. They are held as float64, so exact up to 2^53."""

    __slots__ = ("_low", "arithmetic", "values")

    def __init__(self, batch: Vectors, values: np.ndarray) -> None:
        self.arithmetic, self.values = batch, values
        self._low: int | None = None

    @property
    def low(self) -> int:
        if self._low is None:
            self._low = int(self.values[self.values.argmin()])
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
        if not other or other == 1:
            return other and self
        return -self if other == -1 else self.arithmetic.apply(np.multiply, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return 0 - self

    def __abs__(self) -> Value:
        return self.arithmetic.maximum(self, -self) if self.low < 0 else self


class Vectors:
    """Arithmetic on vectors, with a number for each schedule. `knobs` is `[schedule, knob]`.

    A result that is the same for every schedule becomes an int, and equal vectors are one object. So lowering drops
    the loops, terms and guards that none of these schedules has.

    >>> batch = Vectors(np.array([[2, 6], [3, 4]]))
    >>> a, b = batch.knob(1), batch.knob(1)
    >>> a * b, (a + b).values.tolist()
    (12, [8.0, 7.0])
    """

    def __init__(self, knobs: np.ndarray) -> None:
        self.size, self.concrete = len(knobs), len(knobs) == 1
        self._knobs = iter(np.ascontiguousarray(knobs.T, np.float64))
        self._weights = _weights(self.size.bit_length())[: self.size]
        self._vectors: dict[float | bytes, Vector] = {}
        self._results: dict[tuple[Any, ...], Value] = {}

    def knob(self, low: int) -> Value:
        return self.value(next(self._knobs))

    def value(self, array: np.ndarray) -> Value:
        """An array of whole numbers or of booleans, with one for each schedule."""
        values = array.astype(np.float64, copy=False)
        data = values.tobytes()
        if data[8:] == data[:-8]:
            return int(values[0])
        fingerprint = data if self.size <= _SHORT else values.dot(self._weights)
        vector = self._vectors.get(fingerprint)
        if vector is None or (fingerprint is not data and vector.values.tobytes() != data):
            vector = self._vectors[fingerprint] = Vector(self, values)
        return vector

    def apply(self, function: Callable[[Any, Any], np.ndarray], a: Any, b: Any) -> Value:
        result = self._results.get(key := (function, a, b))
        if result is None:
            array = function(a.values if type(a) is Vector else float(a), b.values if type(b) is Vector else float(b))
            result = self._results[key] = self.value(array)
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

    def divides(self, b: Value, a: Value) -> Value:
        return self.apply(_divides, b, a)

    def nonzero(self, a: Value) -> Value:
        return self.apply(np.not_equal, a, 0)

    def gate(self, a: Value) -> Value:
        return self.less(1, a)

    def choose(self, flag: Value, a: Value, b: Value) -> Value:
        result = self._results.get(key := (flag, a, b))
        if result is None:
            result = self._results[key] = self.value(np.where(_operand(flag) != 0, _operand(a), _operand(b)))
        return result

    def table(self, values: list[Value]) -> np.ndarray:
        """float32 `[value, schedule]`."""
        table = np.empty((len(values), self.size), np.float32)
        constants = [max(-LARGEST, min(v, LARGEST)) if isinstance(v, int) else 0 for v in values]
        table[:] = np.array(constants, np.float32)[:, None]
        with np.errstate(over="ignore"):
            for n, value in enumerate(values):
                if isinstance(value, Vector):
                    table[n] = value.values
        return table.clip(-float(LARGEST), float(LARGEST), out=table)


def _operand(value: Value) -> Any:
    return value.values if isinstance(value, Vector) else float(value)  # type: ignore[arg-type]


def _ceildiv(a: Any, b: Any) -> np.ndarray:
    return np.ceil(a / b) + 0.0  # not -0.0, whose bytes differ from those of 0.0


def _divides(b: Any, a: Any) -> np.ndarray:
    return np.floor(a / b) * b == a


@cache
def _weights(bits: int) -> np.ndarray:
    return np.random.default_rng(0).random(1 << bits)
