"""The buffers that a kernel's data passes through, and the steps at which each is live."""

from dataclasses import dataclass, field
from itertools import pairwise

from costmodel.npu.analysis.marks import TensorMarks
from costmodel.npu.kernels.kernel import Access, BandKernel, Key, Statement

_VECTOR = ("GM", "UB")
_OPERANDS = (("GM", "L1", "L0A"), ("GM", "L1", "L0B"))
_RESULT = ("GM", "UB", "L0C")
_IM2COL = ("GM", "L1")


@dataclass(eq=False)
class ChipBuffer:
    """Live from step `first` through step `last`. `allocated_at` is an axis, or None for the root of the tree."""

    name: str
    tensor: str
    scope: str
    axes: tuple[Key, ...]
    first: int = 0
    last: int = 0
    allocated_at: Key | None = None


@dataclass(frozen=True)
class Step:
    """A copy of `access` from one scope to the next, or (without `access`) the statement's computation."""

    statement: Statement
    writes: ChipBuffer
    reads: tuple[ChipBuffer, ...]
    access: Access | None = None


@dataclass
class Timetable:
    buffers: list[ChipBuffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


def build_timetable(kernel: BandKernel, marks: TensorMarks) -> Timetable:
    """Walk the statements once, without unrolling their loops."""
    walk = _Walk(kernel, marks)
    for statement in kernel.statements:
        walk.run(statement)
    steps = walk.table.steps
    for buffer in walk.table.buffers:
        writes = [n for n, step in enumerate(steps) if step.writes is buffer]
        reads = [n for n, step in enumerate(steps) if buffer in step.reads]
        is_input = not writes or (buffer.scope == "GM" and reads and reads[0] < writes[0])
        buffer.first = 0 if is_input else writes[0]
        buffer.last = reads[-1] if reads and (not writes or reads[-1] > writes[-1]) else len(steps) - 1
        if buffer.scope != "GM":
            users = [steps[n].statement for n in sorted(writes + reads)]
            buffer.allocated_at = _allocation(buffer, users, buffer.tensor in marks.sources)
    return walk.table


def _allocation(buffer: ChipBuffer, users: list[Statement], source: bool) -> Key | None:
    nests = [set(statement.keys(statement.loops)) for statement in users]
    wanted = max(nests[0], default=None) if source or not buffer.axes else min(buffer.axes)
    return max((key for key in set.intersection(*nests) if wanted and key <= wanted), default=None)


class _Walk:
    def __init__(self, kernel: BandKernel, marks: TensorMarks) -> None:
        self.kernel, self.table = kernel, Timetable()
        self.results = {statement.write.tensor for statement in kernel.statements if statement.operands}
        temporaries = {name for name, tensor in kernel.tensors.items() if not tensor.external}
        self.single = marks.targets | self.results | temporaries
        self.known: dict[tuple[str, str], list[ChipBuffer]] = {}
        self.first_axes: dict[str, tuple[Key, ...]] = {}
        self.current: dict[str, set[str]] = {}
        """The scopes that hold each temporary's latest value."""

    def run(self, statement: Statement) -> None:
        write, plain = statement.write, _IM2COL if statement.im2col else _VECTOR
        external = self.kernel.tensors[write.tensor].external
        fills_result = write.tensor in self.results and not statement.reads and not external
        route = _RESULT if statement.operands or fills_result else plain
        uses: dict[tuple[str, tuple[str, ...]], Access] = {}
        for read in statement.reads:
            ways: list[tuple[str, ...]] = [
                way for operand, way in zip(statement.operands, _OPERANDS) if operand == read
            ]
            for way in ways or [route if read.tensor == write.tensor else plain]:
                uses.setdefault((read.tensor, way), read)
        inputs = [buffer for (_, way), read in uses.items() for buffer in self._fetch(statement, read, way)]
        result = self._buffer(statement, write, route[-1])
        self.table.steps.append(Step(statement, result, tuple(inputs)))
        self.current[write.tensor] = {route[-1]}
        if external:
            self._copy(statement, write, result, route[-2::-1])

    def _fetch(self, statement: Statement, read: Access, route: tuple[str, ...]) -> list[ChipBuffer]:
        """Bring a tensor to the end of its route. Returns the buffers that the computation holds."""
        if not self.kernel.tensors[read.tensor].external:
            held = self.current.setdefault(read.tensor, {route[-1]})
            way = ("L0C", "UB", *route[1:]) if route[1] == "L1" else ("L0C", "UB") if route == _VECTOR else ("L0C",)
            route = way[max((n for n, scope in enumerate(way) if scope in held), default=len(way) - 1) :]
            if route[0] in ("L0A", "L0B"):
                return [self._buffer(statement, read, scope) for scope in ("L1", route[0])]
            held.update(route)
        buffers = self._copy(statement, read, self._buffer(statement, read, route[0]), route[1:])
        return [buffer for buffer in buffers if buffer.scope in ("L1", route[-1])]

    def _copy(
        self, statement: Statement, access: Access, source: ChipBuffer, scopes: tuple[str, ...]
    ) -> list[ChipBuffer]:
        buffers = [source, *(self._buffer(statement, access, scope) for scope in scopes)]
        self.table.steps += [Step(statement, to, (start,), access) for start, to in pairwise(buffers)]
        return buffers

    def _buffer(self, statement: Statement, access: Access, scope: str) -> ChipBuffer:
        name, axes = access.tensor, statement.axes(access)
        known = self.known.setdefault((name, scope), [])
        if known and (scope == "GM" or name in self.single):
            return known[0]
        if not self.kernel.tensors[name].external:
            axes = self.first_axes.setdefault(name, axes)
        known.append(ChipBuffer(f"{name}.{scope}" + (f".{len(known) + 1}" if known else ""), name, scope, axes))
        self.table.buffers.append(known[-1])
        return known[-1]
