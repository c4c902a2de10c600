"""Who reads whom, and how: the questions that sketch rules ask of a graph."""

from collections.abc import Callable, Collection, Sequence

from costmodel.graph.ir.expr import Axis, Binary, Call, Const, Expr, Load, Select, walk
from costmodel.graph.tensor import Operation


class Analysis:
    """Access analysis of operations in topological order. Lists of operations come back in that order."""

    def __init__(self, ops: Sequence[Operation]) -> None:
        self.ops = tuple(ops)
        self._reads: dict[Operation, dict[Operation, list[Load]]] = {op: {} for op in ops}
        self._readers: dict[Operation, list[Operation]] = {op: [] for op in ops}
        for op in ops:
            for load in op.loads:
                self._reads[op].setdefault(load.tensor.op, []).append(load)
            for producer in self._reads[op]:
                self._readers[producer].append(op)
        self.sinks = frozenset(op for op in ops if op.body and not self._readers[op])

    def producers(self, op: Operation, inlined: Collection[Operation] = ()) -> list[Operation]:
        """The operations that `op` reads, seen through those that are inlined."""
        return self._through(op, inlined, self._reads.__getitem__)

    def consumers(self, op: Operation, inlined: Collection[Operation] = ()) -> list[Operation]:
        """The operations that read `op`, seen through those that are inlined."""
        return self._through(op, inlined, self._readers.__getitem__)

    def is_output(self, op: Operation) -> bool:
        return op in self.sinks

    def is_simple_access(self, op: Operation) -> bool:
        """Every index is a constant, or one of the spatial axes plus a constant."""
        return all(_axis_order(op, load) is not None for load in op.loads)

    def is_strictly_inlineable(self, op: Operation) -> bool:
        """Whether an operation reads nothing; or reads simply, with no transpose, no branch and no `exp`."""
        if not op.loads:
            return bool(op.body)
        orders = [_axis_order(op, load) for load in op.loads]
        return all(order is not None and order == sorted(set(order)) for order in orders) and not any(
            isinstance(node, Select) or (isinstance(node, Call) and node.name == "exp") for node in walk(*op.body)
        )

    def needs_multi_level_tiling(self, op: Operation) -> bool:
        """Whether an operation reuses its inputs: two of them miss a spatial axis, or one does under a reduction."""
        if "auto_scheduler_simplify_const_tensor_indices" in op.attrs:
            return False
        axes = {axis for axis in op.axis if axis.extent > 1}
        reused = sum(not axes <= set(walk(*loads)) for loads in self._reads[op].values())
        return reused >= (1 if op.reduce_axis else 2)

    def elementwise_match(self, op: Operation, target: Operation) -> bool:
        """Whether `target` is reached from `op` through sole readers of the same shape that read element by element."""
        while op is not target:
            if not op.body or len(self._readers[op]) != 1:
                return False
            (reader,) = self._readers[op]
            straight = list(range(len(reader.axis)))
            if reader.shape != op.shape or any(
                _axis_order(reader, load) != straight for load in self._reads[reader][op]
            ):
                return False
            op = reader
        return True

    def common_outer_iterators(self, op: Operation, target: Operation) -> int:
        """How many leading axes `op` shares with `target` on every path between them; 0 if there is no path."""
        shared = {op: len(op.axis)}
        for reader in self.ops:
            paths = [min(shared[p], self._leading(p, reader)) for p in self._reads[reader] if p in shared]
            if paths:
                shared[reader] = min(paths)
        return shared.get(target, 0)

    def __str__(self) -> str:
        """For each operation, what it reads and who reads it, and the answers above."""
        lines = []
        for op in self.ops:
            traits = (
                self.is_simple_access, self.is_strictly_inlineable, self.needs_multi_level_tiling, self.is_output
            )  # fmt: skip
            found = {test.__name__: str(test(op)).lower() for test in traits} | {
                "reads": ", ".join(dict.fromkeys(map(repr, op.loads))),
                "read by": ", ".join(reader.name for reader in self._readers[op]),
                "elementwise_match": ", ".join(
                    other.name for other in self.ops if other is not op and self.elementwise_match(op, other)
                ),
            }
            lines += [op.name, *(f"  {name}: {text}" for name, text in found.items() if text)]
        return "\n".join(lines)

    def _leading(self, producer: Operation, reader: Operation) -> int:
        for n, (axis, extent) in enumerate(zip(reader.axis, producer.shape)):
            if axis.extent != extent or any(
                _shifted(load.args[n]) is not axis for load in self._reads[reader][producer]
            ):
                return n
        return min(len(reader.axis), len(producer.axis))

    def _through(
        self, op: Operation, inlined: Collection[Operation], step: Callable[[Operation], Collection[Operation]]
    ) -> list[Operation]:
        found: set[Operation] = set()
        stack = [op]
        while stack:
            new = set(step(stack.pop())) - found
            found |= new
            stack += [other for other in new if other in inlined]
        return [other for other in self.ops if other in found and other not in inlined]


def _shifted(index: Expr) -> Expr:
    """The variable `x` of an index `x + c`, `x - c` or `c + x`."""
    if isinstance(index, Binary) and index.op in ("+", "-"):
        a, b = index.args
        if isinstance(b, Const):
            return a
        if isinstance(a, Const) and index.op == "+":
            return b
    return index


def _axis_order(op: Operation, load: Load) -> list[int] | None:
    """The position of the spatial axis behind each index that varies; None unless the access is simple."""
    position: dict[Expr, int] = {axis: n for n, axis in enumerate(op.axis)}
    used = [_shifted(index) for index in load.args if not isinstance(index, Const)]
    return [position[axis] for axis in used] if all(isinstance(a, Axis) and a in position for a in used) else None
