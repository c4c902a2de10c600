"""The graph after a schedule's steps, as TVM's `ReplayAndGetDAG` gives it."""

from dataclasses import replace
from typing import Any

from costmodel.graph import te
from costmodel.graph.graph import Graph
from costmodel.graph.ir.expr import Axis, Const, Expr, Load, rewrite
from costmodel.graph.tensor import Operation
from costmodel.schedule.stage import Factoring, Fusion, Iterator, Stage
from costmodel.schedule.state import State


def replayed(state: State) -> Graph:
    """An operation for each stage: those of caches and of rfactor too, and those that are inlined."""
    new: dict[Operation, Operation] = {}
    for stage in state.stages:
        new[stage.op] = _operation(stage, new) if stage.definition.body else stage.op
    return Graph([new[tensor.op].outputs[tensor.index] for tensor in state.graph.tensors])


def _operation(stage: Stage, new: dict[Operation, Operation]) -> Operation:
    op = stage.definition
    axes = {old: Axis(old.name, int(size), old.start, old.reduce) for old, size in stage.domain.items()}  # type: ignore[arg-type]
    values: dict[Any, Expr] = dict(axes)
    guards: list[Expr] = []
    for factoring in stage.factorings:
        values |= _unfactored(factoring, values, guards)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Load):
            return Load(new[node.tensor.op].outputs[node.tensor.index], *node.args)
        return values.get(node, node)

    body = tuple(rewrite(value, rule) for value in op.body)
    where = te.all(*guards, *([] if op.where is None else [rewrite(op.where, rule)]))
    free = [new[t.op].outputs[t.index] for t in op.attrs.get("layout_free_placeholders", ()) if t.op in new]
    attrs = {
        key: free if key == "layout_free_placeholders" else each for key, each in op.attrs.items() if key != "copy_of"
    }
    spatial, reduced = (tuple(axes[axis] for axis in own) for own in (op.axis, op.reduce_axis))
    op = replace(op, axis=spatial, reduce_axis=reduced, body=body, attrs=attrs)
    if op.reducer and not reduced:  # rfactor took its only reduction loop
        op = replace(op, reduce_axis=(Axis("unit", 1, reduce=True),))
    return replace(op, where=None if isinstance(where, Const) and where.value else where)


def _unfactored(factoring: Factoring, known: dict[Any, Expr], guards: list[Expr]) -> dict[Axis, Expr]:
    """The reduction axes from before an rfactor, in terms of those after it."""
    extents: dict[Iterator, Any] = factoring.extents
    values = {loop: known[axis] for loop, axis in factoring.axis_of.items()}
    for relation in reversed(factoring.relations):
        if isinstance(relation, Fusion):
            rest = values[relation.whole]
            for n, part in reversed(list(enumerate(relation.parts))):
                values[part], rest = rest % extents[part] if n else rest, rest // extents[part]
            continue
        total: Any = 0
        reach = 1
        for part in relation.parts:
            total, reach = total * extents[part] + values[part], reach * extents[part]
        values[relation.whole] = total
        guards += [total < extents[relation.whole]] * (reach > extents[relation.whole])
    return {axis: values[root] + axis.start for axis, root in factoring.roots.items()}
