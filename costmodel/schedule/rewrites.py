"""The operations that caching, factoring and inlining make. All are memoised: a task's sketches share them."""

import math
from dataclasses import replace
from functools import lru_cache

from costmodel.graph.ir.affine import constant_of
from costmodel.graph.ir.dtypes import is_float
from costmodel.graph.ir.expr import Axis, Binary, Cast, Const, Expr, Load, Select, binary, cast, rewrite, substitute
from costmodel.graph.tensor import Operation

_memoised = lru_cache(maxsize=4096)
Inlined = tuple[tuple[Operation, Operation], ...]
"""Each inlined stage's operation, with its current definition."""


def _copy_of(source: Operation, name: str, axes: tuple[Axis, ...]) -> Operation:
    return Operation(name, axes, source.dtypes, tuple(Load(tensor, *axes) for tensor in source.outputs))


@_memoised
def cached_copy(op: Operation, name: str) -> Operation:
    copy = _copy_of(op, name, tuple(Axis(f"ax{n}", extent) for n, extent in enumerate(op.shape)))
    return replace(copy, attrs={"copy_of": op})


@_memoised
def redirected(definition: Operation, old: Operation, new: Operation) -> Operation:
    """A copy of `definition` that reads `new` wherever it read `old`."""

    def rule(node: Expr) -> Expr:
        moved = isinstance(node, Load) and node.tensor.op is old
        return Load(new.outputs[node.tensor.index], *node.args) if moved else node  # type: ignore[attr-defined]

    where = None if definition.where is None else rewrite(definition.where, rule)
    return replace(definition, body=tuple(rewrite(value, rule) for value in definition.body), where=where)


@_memoised
def cached_work(definition: Operation, name: str) -> tuple[Operation, Operation]:
    """An operation that does the work, and the copy that takes its place."""
    work = replace(definition, name=name)
    return work, _copy_of(work, definition.name, definition.axis)


@_memoised
def factored(definition: Operation, names: tuple[str, ...], chosen: int, position: int) -> tuple[Operation, Operation]:
    """Partial reductions over the loops `names` but for the `chosen` one, and the reduction of those partial results.

    The new axes' extents here are only upper bounds; the stage's `domain` has the true ones.
    """
    most = math.prod(axis.extent for axis in definition.reduce_axis)
    kept, rest = Axis(names[chosen], most), names[:chosen] + names[chosen + 1 :]
    spatial = definition.axis
    partial = replace(
        definition,
        name=f"{definition.name}.rf",
        axis=(*spatial[:position], kept, *spatial[position:]),
        reduce_axis=tuple(Axis(name, most, reduce=True) for name in rest),
        attrs={},
    )
    across = Axis(f"{names[chosen]}.v", most, reduce=True)
    body = tuple(Load(tensor, *spatial[:position], across, *spatial[position:]) for tensor in partial.outputs)
    return partial, Operation(definition.name, spatial, definition.dtypes, body, (across,), definition.reducer)


class Inliner:
    """Substitutes the `inlined` stages, which are in the order of the graph, and simplifies.

    `as_featurised` reads an inlined constant matrix (Winograd's) as 1, and a division by a constant as a product, as
    TVM's extractor does.
    """

    def __init__(self, inlined: Inlined, as_featurised: bool) -> None:
        self._as_featurised, self._flat = as_featurised, dict[Operation, Operation]()
        for op, definition in inlined:
            self._flat[op] = self(definition)

    def __call__(self, definition: Operation) -> Operation:
        sources = tuple((t.op, self._flat[t.op]) for t in definition.inputs if t.op in self._flat)
        return _flattened(definition, sources, self._as_featurised)


@_memoised
def _flattened(definition: Operation, flat: Inlined, as_featurised: bool) -> Operation:
    sources = dict(flat)

    def rule(node: Expr) -> Expr:
        if not (isinstance(node, Load) and node.tensor.op in sources):
            return _simplified(node, as_featurised)
        source = sources[node.tensor.op]
        if as_featurised and "const_matrix" in source.attrs:
            return Const(1, node.dtype)
        return substitute(source.body[node.tensor.index], dict(zip(source.axis, node.args)))

    where = None if definition.where is None else rewrite(definition.where, rule)
    return replace(definition, body=tuple(rewrite(value, rule) for value in definition.body), where=where)


@_memoised
def stored_values(op: Operation) -> tuple[Expr, ...]:
    """What a reduction's update stores, with `Running` for the values so far; for any other operation, its body."""
    if op.reducer is None:
        return op.body
    running = tuple(Running(tensor) for tensor in op.outputs)
    return tuple(rewrite(value, _simplified) for value in op.reducer.combine(running, op.body))


class Running(Load):
    """The element that a reduction is updating."""

    __slots__ = ()


def _simplified(node: Expr, as_featurised: bool = False) -> Expr:
    if isinstance(node, Select) and isinstance(node.args[0], Const):
        return node.rebuilt(list(node.args))
    if isinstance(node, Cast):
        at_start = rewrite(node.args[0], lambda n: Const(n.start, n.dtype) if _is_unit(n) else n)  # type: ignore[attr-defined]
        value = constant_of(at_start)
        return node if value is None else cast(node.dtype, Const(value, at_start.dtype))
    if isinstance(node, Binary):
        a, b = node.args
        if node.op in (">", ">="):
            return binary(node.op.replace(">", "<"), b, a)
        if node.op == "/" and is_float(node.dtype) and isinstance(b, Const):
            exact = abs(math.frexp(b.value)[0]) == 0.5 and 2**-100 < abs(b.value) < 2**100
            return a * Const(1 / b.value, b.dtype) if exact or as_featurised else node
    return node


def _is_unit(node: Expr) -> bool:
    return isinstance(node, Axis) and node.extent == 1
