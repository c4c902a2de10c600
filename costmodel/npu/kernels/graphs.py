"""A graph as a kernel. Operations that pass tensors element by element share one nest, and keep those on the chip."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from costmodel.graph.graph import Graph
from costmodel.graph.ir.affine import affine
from costmodel.graph.ir.dtypes import bytes_of
from costmodel.graph.ir.expr import Axis, Binary, Call, Const, Expr, Load, Select, Var, rewrite, substitute, walk
from costmodel.graph.tensor import Operation, Tensor
from costmodel.npu.kernels.kernel import Array, BandKernel, BandLoop, Conv, Range, Statement
from costmodel.npu.kernels.statements import factors, is_matrix_product, statement_of

Place = tuple[Operation, Axis]
"""One operation's loop. Operations may share an `Axis` object, so that alone is not enough."""

_LAYOUTS = {(4, 1, 2): "NHWC", (4, 2, 3): "NCHW", (5, 1, 2): "NHWC1C0", (5, 2, 3): "NC1HWC0"}


class GraphReader:
    """Reads a graph as a kernel.

    `kernel` is the result, and `loops` places each loop of the graph on one of its axes.

    Unless `fuse`, a nest ends after a reduction that is not a cube statement, so that the reduction can be cut.
    """

    def __init__(self, graph: Graph, name: str = "the graph", fuse: bool = True) -> None:
        self._fuse = fuse
        pads = {op for op in graph.ops if _only_pads(op) and op.outputs[0] not in graph.outputs}
        self._ops = [op for op in graph.ops if op.body and op not in pads]
        self._bodies = {op: [_unpadded(part, pads) for part in op.expressions] for op in self._ops}
        self._loads = {op: [n for n in walk(*self._bodies[op]) if isinstance(n, Load)] for op in self._ops}
        self._cubes = {op: cube for op in self._ops if (cube := _cube(op, self._bodies[op][0]))}
        self.loops: dict[Place, BandLoop] = {}
        nests, band = self._nests(), 0
        for nest in nests:
            self._place(nest, band)
            band += any(map(_axes, nest))
        tensors = [tensor for op in graph.ops if op not in pads for tensor in op.outputs]
        self._names = dict(zip(tensors, _distinct(tensor.name for tensor in tensors)))
        external = {*graph.inputs, *graph.outputs}
        for nest in nests:
            external |= {load.tensor for op in nest for load in self._loads[op] if load.tensor.op not in nest}
        self.kernel = BandKernel(
            name,
            tuple(self.loops.values()),
            tuple(self._statement(tensor) for nest in nests for op in nest for tensor in op.outputs),
            {self._names[t]: Array(t.shape, bytes_of(t.dtype), t in external) for t in tensors},
        )

    def _links(self, op: Operation, producer: Operation) -> list[tuple[Place, Place]] | None:
        """The pairs of loops that become one if the two share a nest; None if they cannot."""
        if op in self._cubes or not (_axes(op) and _axes(producer)):
            return None
        if producer.reducer and not self._fuse and producer not in self._cubes:
            return None
        links = []
        for load in (load for load in self._loads[op] if load.tensor.op is producer):
            for index, axis in zip(load.args, producer.axis):
                if isinstance(index, Axis) and (index.start, index.extent) == (0, axis.extent):
                    links.append(((op, index), (producer, axis)))
                elif axis.extent > 1:
                    return None
        return links

    def _producers(self, op: Operation) -> list[Operation]:
        return list(dict.fromkeys(load.tensor.op for load in self._loads[op] if load.tensor.op.body))

    def _nests(self) -> list[list[Operation]]:
        """An operation's stage counts the trips through main memory before it, so that nests never form a cycle."""
        stage: dict[Operation, int] = {}
        for op in self._ops:
            stage[op] = max((stage[p] + (self._links(op, p) is None) for p in self._producers(op)), default=0)
        pairs = [(op, p) for op in self._ops for p in self._producers(op) if stage[p] == stage[op]]
        nests = []
        for nest in _groups(self._ops, pairs):
            tangled = any(len({op for op, _ in shared}) < len(shared) for shared in self._shared_loops(nest))
            nests += [[op] for op in nest] if tangled else [nest]
        return sorted(nests, key=lambda nest: stage[nest[0]])

    def _shared_loops(self, nest: Sequence[Operation]) -> list[list[Place]]:
        """The loops that are one, in the order of the deepest operation."""
        places = [(op, axis) for op in sorted(nest, key=lambda op: -len(_axes(op))) for axis in _axes(op)]
        inside = [(op, p) for op in nest for p in self._producers(op) if p in nest]
        return _groups(places, [link for op, p in inside for link in self._links(op, p) or ()])

    def _place(self, nest: Sequence[Operation], band: int) -> None:
        shared = self._shared_loops(nest)
        number = {place: n for n, places in enumerate(shared) for place in places}
        inner: set[int] = set()
        for op in (op for op in nest if op.reduce_axis):
            later = {op}
            for other in nest:
                if not later.isdisjoint(self._producers(other)):
                    later.add(other)
            beyond = {number[other, axis] for other in later - {op} for axis in _axes(other)}
            if beyond := beyond - {number[op, axis] for axis in op.axis}:
                inner |= beyond | {number[op, axis] for axis in op.reduce_axis}
        axes = [(places, None) for n, places in enumerate(shared) if n not in inner]
        merged: list[list[Place]] = []
        for places in (shared[n] for n in sorted(inner)):
            partner = next((other for other in merged if _can_share(other, places)), None)
            if partner is None:
                merged.append(places)
            else:
                partner += places
        reason = "a later statement of its nest needs the whole of a reduction"
        for position, (places, why) in enumerate([*axes, *((places, reason) for places in merged)]):
            coincident = not any(axis.reduce for _, axis in places)
            for op, axis in places:
                name = places[0][1].name
                self.loops[op, axis] = BandLoop((band, position), name, Range(axis.start, axis.extent), coincident, why)

    def _statement(self, tensor: Tensor) -> Statement:
        op = tensor.op
        variables = {axis: Var(name) for axis, name in zip(_axes(op), _distinct(axis.name for axis in _axes(op)))}
        write, parts = Load(tensor, *op.axis), self._bodies[op]
        value = Call("combine", tensor.dtype, write, *parts) if op.reducer else parts[tensor.index]
        operands, conv = self._cubes.get(op, ((), None))

        def renamed(load: Load) -> Load:
            return Load(load.tensor, *(substitute(index, variables) for index in load.args))

        statement = statement_of(
            self._names[tensor],
            renamed(write),
            substitute(value, variables),
            None if op.where is None else substitute(parts[-1], variables),
            {variable.name: self.loops[op, axis] for axis, variable in variables.items()},
            tuple(map(renamed, operands)),
            self._names.__getitem__,
        )
        return replace(statement, conv=conv)


def _axes(op: Operation) -> tuple[Axis, ...]:
    return op.axis + op.reduce_axis


def _can_share(a: Sequence[Place], b: Sequence[Place]) -> bool:
    ranges = {(axis.start, axis.extent) for _, axis in (a[0], b[0])}
    return len(ranges) == 1 and {op for op, _ in a}.isdisjoint(op for op, _ in b)


def _groups(items: Sequence, pairs: Iterable[tuple]) -> list[list]:
    """The connected components, each in the order of `items`."""
    label = {item: n for n, item in enumerate(items)}
    for a, b in pairs:
        kept, gone = sorted((label[a], label[b]))
        if kept != gone:
            label = {item: kept if n == gone else n for item, n in label.items()}
    return [[item for item in items if label[item] == n] for n in sorted(set(label.values()))]


def _distinct(names: Iterable[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        while name in taken:
            name += "_"
        taken.append(name)
    return taken


def _only_pads(op: Operation) -> bool:
    """Whether an operation only surrounds a tensor with a constant, which the copy to the chip does on the way."""
    if len(op.body) != 1 or op.reducer or len(op.loads) != 1 or not isinstance(op.body[0], Select):
        return False
    _, inside, fill = op.body[0].args
    if not (isinstance(inside, Load) and isinstance(fill, Const) and len(inside.args) == len(op.axis)):
        return False
    shifted = all((form := affine(index)) and form[0] == {axis: 1} for index, axis in zip(inside.args, op.axis))
    return shifted and op.shape != inside.tensor.shape


def _unpadded(value: Expr, pads: set[Operation]) -> Expr:
    def rule(node: Expr) -> Expr:
        while isinstance(node, Load) and (pad := node.tensor.op) in pads:
            node = substitute(pad.loads[0], dict(zip(pad.axis, node.args)))
        return node

    return rewrite(value, rule)


def _cube(op: Operation, body: Expr) -> tuple[tuple[Load, ...], Conv | None] | None:
    """The operands of a matrix product, or those of a 2-D convolution with its parameters."""
    result = op.reducer.result if op.reducer else ()
    if not (len(result) == 1 and isinstance(result[0], Binary) and result[0].op == "+" and (pair := factors(body))):
        return None
    for operands in (pair, pair[::-1]):
        if conv := _convolution(op, operands[0]):
            return operands, conv
    named = {axis: Var(str(n)) for n, axis in enumerate(_axes(op))}
    write = Load(op.outputs[0], *op.axis)
    loads = [Load(load.tensor, *(substitute(index, named) for index in load.args)) for load in (write, *pair)]
    return (pair, None) if is_matrix_product(*loads) else None


def _convolution(op: Operation, feature: Load) -> Conv | None:
    if len(feature.args) != len(op.axis) or not op.axis or feature.args[0] is not op.axis[0]:
        return None
    windows = {}
    for n, (index, axis) in enumerate(zip(feature.args, op.axis)):
        terms, offset = affine(index) or ({}, 0)
        taps = [tap for tap in op.reduce_axis if tap in terms]
        if len(terms) == 2 and axis in terms and len(taps) == 1 and min(terms.values()) > 0:
            windows[n] = feature.tensor.shape[n], taps[0].extent, max(-offset, 0), terms[axis], terms[taps[0]]
    if (layout := _LAYOUTS.get((len(op.axis), *windows))) is None:  # type: ignore[arg-type]
        return None
    size, kernel, pad, stride, dilation = zip(*windows.values())
    return Conv(feature=size, kernel=kernel, pad=pad, stride=stride, dilation=dilation, layout=layout)  # type: ignore[arg-type]
