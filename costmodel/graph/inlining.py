"""Which stages the sketch rules leave out of line, so that no expression grows without bound."""

from functools import lru_cache
from typing import NamedTuple

from costmodel.graph.graph import Graph
from costmodel.graph.ir.expr import Expr, Load, walk
from costmodel.graph.tensor import Operation

_DEEPEST, _MOST_STAGES, _LARGEST = 100, 64, 20_000
_SMALL, _MOST_COPIES = 256, 4
"""An expression of more than so many nodes may be so many times as large as the stages that it is made of."""


class _Grown(NamedTuple):
    size: int
    depth: int
    stages: frozenset[Operation]

    @property
    def fits(self) -> bool:
        distinct = sum(value.size for op in self.stages for value in op.expressions)
        small = self.size <= min(max(_SMALL, _MOST_COPIES * distinct), _LARGEST)
        return small and self.depth <= _DEEPEST and len(self.stages) <= _MOST_STAGES


@lru_cache(maxsize=256)
def kept_apart(graph: Graph) -> frozenset[Operation]:
    """The stages that must not be inlined.

    With every other stage inlined, all expressions still fit. A reader that would not gives up its largest input.
    """
    inlined: dict[Operation, _Grown] = {}
    kept = set()
    for op in graph.ops:
        sources = sorted({t.op: None for t in op.inputs if t.op in inlined}, key=lambda source: inlined[source].size)
        while not (grown := _grown(op, inlined)).fits and sources:
            kept.add(largest := sources.pop())
            del inlined[largest]
        if op.body and not op.reducer:
            inlined[op] = grown
    return frozenset(kept)


def _grown(op: Operation, inlined: dict[Operation, _Grown]) -> _Grown:
    size: dict[Expr, int] = {}
    depth: dict[Expr, int] = {}
    for node in walk(*op.expressions):
        size[node] = 1 + sum(size[arg] for arg in node.args)
        depth[node] = 1 + max((depth[arg] for arg in node.args), default=0)
        if isinstance(node, Load) and (source := inlined.get(node.tensor.op)):
            size[node] = source.size * max((size[arg] for arg in node.args), default=1)
            depth[node] += source.depth - 2
    stages = frozenset([op]).union(*(inlined[t.op].stages for t in op.inputs if t.op in inlined))
    roots = op.expressions
    return _Grown(sum(size[root] for root in roots), max((depth[root] for root in roots), default=0), stages)
