"""Integer forms over C's loop variables.

Unlike a nest's indices they hold plain ints and compare by structure, so that equal terms cancel, and they simplify
again whenever a loop is cut into vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


@dataclass(eq=False)
class Variable:
    """The counter of a C loop, from 0 up to `extent`. It is unrolled if that makes at most `unroll` statements."""

    name: str
    extent: int
    reduce: bool = False
    parallel: bool = False
    vector: bool = False
    unroll: int = 0

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @property
    def variables(self) -> frozenset[Variable]:
        return frozenset([self])

    @property
    def value(self) -> Linear:
        return Linear({self: 1} if self.extent > 1 else {})

    def __str__(self) -> str:
        return self.name


class Quotient(NamedTuple):
    """A term of an index: `base // by`, or with `modulo` set, `base % by`."""

    base: Linear
    by: int
    modulo: bool

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = self.base.bounds
        return (0, self.by - 1) if self.modulo else (low // self.by, high // self.by)

    @property
    def variables(self) -> frozenset[Variable]:
        return self.base.variables

    def __str__(self) -> str:
        shift = min(
            self.base.bounds[0] // self.by, 0
        )  # C rounds towards zero, so keep the dividend from being negative
        text = f"({(self.base - shift * self.by).operand} {'%' if self.modulo else '/'} {self.by})"
        return f"({text} - {-shift})" if shift and not self.modulo else text


Term = Variable | Quotient


class Linear:
    """An index as a linear form, `constant + sum(coefficient * term)`. It is immutable, and `str` gives C."""

    def __init__(self, terms: Mapping[Term, int] | None = None, constant: int = 0) -> None:
        self.terms = {term: c for term, c in (terms or {}).items() if c}
        self.constant = constant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Linear) and (self.terms, self.constant) == (other.terms, other.constant)

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        added = {term: self.terms.get(term, 0) + c for term, c in other.terms.items()}
        return Linear(self.terms | added, self.constant + other.constant)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __mul__(self, scale: int) -> Linear:
        return Linear({term: c * scale for term, c in self.terms.items()}, self.constant * scale)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [sorted(c * end for end in term.bounds) for term, c in self.terms.items()]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*(term.variables for term in self.terms))

    def stride(self, variable: Variable) -> int | None:
        """How much a step of `variable` adds; None if that is not constant."""
        hidden = any(isinstance(term, Quotient) and variable in term.variables for term in self.terms)
        return None if hidden else self.terms.get(variable, 0)

    def partition(self, chosen: Callable[[Term], bool]) -> tuple[Linear, Linear]:
        """The chosen terms with the constant, and the others."""
        first = Linear({term: c for term, c in self.terms.items() if chosen(term)}, self.constant)
        return first, self - first

    def _separate(self, by: int) -> tuple[Linear, Linear]:
        whole = Linear({term: c // by for term, c in self.terms.items() if c % by == 0}, self.constant // by)
        return whole, self - whole * by

    def divmod(self, by: int) -> tuple[Linear, Linear]:
        whole, rest = self._separate(by)
        low, high = rest.bounds
        if low // by == high // by:
            return whole + low // by, rest - low // by * by
        for unit in sorted({math.gcd(c, by) for c in rest.terms.values()} - {1}, reverse=True):
            coarse, fine = rest._separate(unit)
            if fine.bounds[0] >= 0 and fine.bounds[1] < unit:  # the fine terms never carry
                quotient, remainder = coarse.divmod(by // unit)
                return whole + quotient, remainder * unit + fine
        return whole + Linear({Quotient(rest, by, False): 1}), Linear({Quotient(rest, by, True): 1})

    def recombined(self) -> Linear:
        """The same index, with `x // n * n + x % n` turned back into `x`."""
        for term, c in self.terms.items():
            if isinstance(term, Quotient) and term.modulo:
                partner = term._replace(modulo=False)
                if self.terms.get(partner) == c * term.by:
                    return (self - Linear({term: c, partner: c * term.by}) + term.base * c).recombined()
        return self

    def substituted(self, values: Mapping[Variable, Linear]) -> Linear:
        if self.variables.isdisjoint(values):
            return self
        total = Linear({}, self.constant)
        for term, c in self.terms.items():
            if isinstance(term, Variable):
                total += values.get(term, term.value) * c
            else:
                total += term.base.substituted(values).divmod(term.by)[term.modulo] * c
        return total

    @property
    def operand(self) -> str:
        """The index as C, in parentheses where an operator would need them."""
        text = str(self)
        return text if text.isidentifier() or text.isdigit() else f"({text})"

    def __str__(self) -> str:
        ordered = sorted(self.terms.items(), key=lambda item: -abs(item[1]))
        parts = [(c, f"{term}" if abs(c) == 1 else f"{term} * {abs(c)}") for term, c in ordered]
        if self.constant or not parts:
            parts.append((self.constant, str(abs(self.constant))))
        parts.sort(key=lambda part: part[0] < 0)
        text = "".join(f" {'-' if c < 0 else '+'} {part}" for c, part in parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]
