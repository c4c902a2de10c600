"""Telling graphs apart: the workload key of a graph that has no name, and a digest of what any graph computes."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Protocol

from costmodel.graph.ir.expr import Const, Expr, Load, Var, is_rounded, walk
from costmodel.graph.tensor import Operation, Tensor


class _Graph(Protocol):
    ops: tuple[Operation, ...]
    tensors: tuple[Tensor, ...]

    def text(self, rounded: bool) -> str: ...


def digest(graph: _Graph) -> str:
    """A digest that changes with anything that could change a kernel or its time, and not with a name."""
    position = {op: n for n, op in enumerate(graph.ops)}

    def plain(value: Any) -> Any:
        return [position.get(value.op), value.index] if hasattr(value, "op") else repr(value)

    parts = [[op.dtypes, _ranges(op), _structure(op, position), op.attrs] for op in graph.ops]
    return _hashed(json.dumps([parts, graph.tensors], default=plain))


def short_key(graph: _Graph) -> str:
    """The workload key made from the graph's text, with numbers to six digits. Logs name most graphs by this."""
    reductions = [[(axis.start, axis.extent) for axis in op.reduce_axis] for op in graph.ops]
    wiring = [[graph.ops.index(tensor.op) for tensor in op.inputs] for op in graph.ops]
    return _key(graph, _hashed(f"{graph.text(rounded=True)}{reductions}{wiring}"))


def key(graph: _Graph) -> str:
    """The short key, unless another graph could have the same text."""
    return _key(graph, digest(graph)) if any(map(_is_ambiguous, graph.ops)) else short_key(graph)


def _key(graph: _Graph, name: str) -> str:
    return json.dumps([name, *(tensor.shape for tensor in graph.tensors)])


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _ranges(op: Operation) -> list[tuple[int, int, bool]]:
    return [(axis.start, axis.extent, axis.reduce) for axis in op.axis + op.reduce_axis]


def _roots(op: Operation) -> tuple[Expr, ...]:
    return op.expressions + (op.reducer.result + op.reducer.identity if op.reducer else ())


def _structure(op: Operation, position: dict[Operation, int]) -> list[str]:
    variables = op.axis + op.reduce_axis + (op.reducer.lhs + op.reducer.rhs if op.reducer else ())
    found: dict[Expr, str] = {variable: str(n) for n, variable in enumerate(variables)}
    for node in walk(*_roots(op)):
        if not isinstance(node, Var):
            own = [getattr(node, field, None) for field in ("dtype", "value", "op", "name", "lazy")]
            source = (position[node.tensor.op], node.tensor.index) if isinstance(node, Load) else None
            found[node] = _hashed(f"{type(node).__name__}{own}{source}{[found[arg] for arg in node.args]}")
    return [found[root] for root in _roots(op)]


def _is_ambiguous(op: Operation) -> bool:
    """The text omits a constant's later digits and type, a reducer's identity, and which of two namesakes is meant.

    Things of one name are taken to be mentioned in turn.
    """
    if any(isinstance(node, Const) and is_rounded(node.value) for node in walk(*op.expressions)):
        return True
    if op.reducer and not op.reducer.builtin:
        return True
    if any(dtype not in ("float32", "int32", "bool") for dtype in op.dtypes) and op.body and not op.loads:
        return True
    alike, mentions = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
    named: list[Any] = [*op.inputs, *op.axis, *op.reduce_axis]
    for each in named:
        alike[each.name].append(each)
    if all(len(group) == 1 for group in alike.values()):
        return False
    for each in _mentions(op):
        mentions[each.name].append(each)
    return any(
        each is not alike[name][n % len(alike[name])] for name in mentions for n, each in enumerate(mentions[name])
    )


def _mentions(op: Operation) -> Iterator[Any]:
    stack = list(op.expressions[::-1])
    while stack:
        node = stack.pop()
        stack += node.args[::-1]
        if isinstance(node, Load | Var):
            yield node.tensor if isinstance(node, Load) else node
