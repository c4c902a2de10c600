"""What the C generator works on: loops over flat buffers, with expressions whose indices are linear forms."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from costmodel.codegen.linear import Linear, Variable
from costmodel.graph.ir.dtypes import bytes_of
from costmodel.graph.ir.expr import Const, Expr, rewrite, walk
from costmodel.graph.tensor import Reducer


class Names:
    """Distinct C identifiers from any text.

    A buffer's ends in `_` and a loop's in `_` and a number, so neither can be a keyword, a macro or one of our helpers.
    """

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def buffer(self, text: str) -> str:
        stem = self._stem(text)
        return self._first(f"{stem}{n or ''}_" for n in range(len(self._taken) + 1))

    def loop(self, text: str) -> str:
        stem, _, level = self._stem(text).lower().partition("_")
        first = int(level) if level.isdigit() else 0
        return self._first(f"{stem}_{first + 10 * n}" for n in range(len(self._taken) + 1))

    def _first(self, candidates: Iterator[str]) -> str:
        name = next(name for name in candidates if name not in self._taken)
        self._taken.add(name)
        return name

    @staticmethod
    def _stem(text: str) -> str:
        stem = re.sub("[^A-Za-z0-9]+", "_", text)[:32].strip("_")
        return stem if stem[:1].isalpha() else "t" + stem


@dataclass(eq=False)
class Buffer:
    """A flat array. One that is `threaded` lives inside a parallel loop, so each thread has its own."""

    name: str
    dtype: str
    size: int
    threaded: bool = False

    @property
    def bytes(self) -> int:
        return self.size * bytes_of(self.dtype)


class Position(Expr):
    """An integer that follows from the loops."""

    __slots__ = ("form",)

    def __init__(self, form: Linear, dtype: str = "int64") -> None:
        super().__init__(dtype)
        self.form = form


class Negative(Position):
    """The condition `form < 0`."""

    __slots__ = ()


def negative(form: Linear) -> Expr:
    low, high = form.bounds
    return Negative(form, "bool") if low < 0 <= high else Const(high < 0, "bool")


class Element(Expr):
    """An element of a buffer; the one argument is its address."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, address: Expr) -> None:
        super().__init__(buffer.dtype, address)
        self.buffer = buffer

    def rebuilt(self, args: list[Expr]) -> Expr:
        return Element(self.buffer, args[0])

    def stride(self, variable: Variable) -> int | None:
        address = self.args[0]
        if isinstance(address, Position):
            return address.form.stride(variable)
        return None if varies(address, variable) else 0


class Register(Expr):
    """A C variable. If it is a vector, the one argument is the lane."""

    __slots__ = ("name",)

    def __init__(self, name: str, dtype: str, *lane: Expr) -> None:
        super().__init__(dtype, *lane)
        self.name = name

    def rebuilt(self, args: list[Expr]) -> Expr:
        return Register(self.name, self.dtype, *args)


def forms(*nodes: Expr) -> list[Linear]:
    return [node.form for node in walk(*nodes) if isinstance(node, Position)]


def elements(*nodes: Expr) -> list[Element]:
    return [node for node in walk(*nodes) if isinstance(node, Element)]


def varies(node: Expr, variable: Variable) -> bool:
    return any(variable in form.variables for form in forms(node))


def specialised(root: Expr, values: Mapping[Variable, Linear], holding: Collection[Linear] = ()) -> Expr:
    """Replace an expression's variables, and simplify the conditions that this settles.

    The forms in `holding` are negative.
    """

    def rule(node: Expr) -> Expr:
        if isinstance(node, Negative):
            return Const(True, "bool") if node.form in holding else negative(node.form.substituted(values))
        return Position(node.form.substituted(values), node.dtype) if isinstance(node, Position) else node

    return rewrite(root, rule)


class Limit(NamedTuple):
    """Work is done only while `form < 0`. One that is `reduce` holds back updates, but not the initial store."""

    form: Linear
    reduce: bool = False


@dataclass(frozen=True, eq=False)
class Work:
    """One stage. `steps` are its loops, outermost first, with the stages computed inside them in between.

    Innermost, `values` are stored to `targets` or, with a `reducer`, combined into them wherever `where` holds.
    """

    steps: list[Variable | Work]
    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    limits: list[Limit] = field(default_factory=list)
    reducer: Reducer | None = None
    where: Expr = field(default_factory=lambda: Const(True, "bool"))
    allocates: tuple[Buffer, ...] = ()

    @property
    def forms(self) -> list[Linear]:
        return forms(*self.targets, *self.values, self.where) + [limit.form for limit in self.limits]

    def specialised(self, values: Mapping[Variable, Linear], holding: Collection[Linear] = ()) -> Work:
        """Specialise the innermost statement and the limits for these values."""
        return replace(
            self,
            targets=tuple(specialised(node, values) for node in self.targets),
            values=tuple(specialised(node, values, holding) for node in self.values),
            where=specialised(self.where, values, holding),
            limits=[Limit(form.substituted(values), reduce) for form, reduce in self.limits],
        )
