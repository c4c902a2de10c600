"""The code of a register tile: a version for the whole tile, and one for each shape that its edges can have."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from costmodel.codegen.expressions import Printer, at_lane, below_zero, conjuncts
from costmodel.codegen.linear import Linear, Variable
from costmodel.codegen.loops import Code, Scope, bounds, guarded, joined, least, nested
from costmodel.codegen.prelude import computed
from costmodel.codegen.tiles import Tile
from costmodel.codegen.work import Element, Negative, Position, Register, Work, varies
from costmodel.graph.ir.dtypes import bytes_of
from costmodel.graph.ir.expr import Const, Expr, Select, rewrite, select, walk
from costmodel.graph.tensor import Reducer

_MOST_VERSIONS = 6
_PARTIAL_SUMS = 4
_SCALAR = Variable("lane", 1)

Point = tuple[Work, Variable]
"""The statement at one place of a tile, and the lanes that it covers."""


class Microkernel:
    """The C code of one register tile.

    If `fresh`, the tile's reductions are all that the stage has, so its accumulators start from the identity.
    """

    def __init__(self, tile: Tile, printer: Printer, fresh: bool) -> None:
        self.tile, self.printer, self.prelude, self.fresh = tile, printer, printer.prelude, fresh

    def code(self, scope: Scope) -> Code:
        tile = self.tile
        rooms = {v: [v.value - form for form, _ in scope.limits if v in form.variables] for v in tile.variables}
        inside = Scope(scope.known, [limit for limit in scope.limits if limit.form.variables.isdisjoint(rooms)])
        counts = {v: least([Linear({}, v.extent), *room], self.prelude) for v, room in rooms.items() if room}
        choices = [sorted({v.extent}.union(*(_values(r, v.extent) for r in rooms[v])), reverse=True) for v in rooms]
        shapes = list(itertools.islice(itertools.product(*choices), 256))
        shapes.sort(key=lambda shape: sum(size < v.extent for v, size in zip(rooms, shape)))
        branches = []
        for n, shape in enumerate(shapes[:_MOST_VERSIONS]):
            tests = [f"count_{v} == {size}" for v, size in zip(rooms, shape) if v in counts]
            if n == 0 and (interior := self._interior()):
                clear = self._version(tile.work.specialised({}, interior), shape, inside, True)
                branches.append((tests + [below_zero(form) for form in interior.values()], clear))
            branches.append((tests, self._version(tile.work, shape, inside, not branches)))
        if len(shapes) > _MOST_VERSIONS:
            along = tile.lane if tile.lane in tile.reductions else None
            single = Microkernel(replace(tile, variables=[], lane=along), self.printer, self.fresh)
            branches.append(([], nested(tile.variables, scope, single.code, self.prelude, unroll=False)))
        if len(branches) == 1 and not counts:
            return branches[0][1]
        code = Code([f"const int64_t count_{v} = {count};" for v, count in counts.items()], math.inf)
        for n, (tests, body) in enumerate(branches):
            code += body.under(("else " * (n > 0) + (f"if ({' && '.join(tests)})" if tests else "")).strip())
        return code

    def _interior(self) -> dict[Linear, Linear]:
        """Conditions such as padding's, each with a form that is negative if it holds throughout the tile."""
        tile, found = self.tile, {}
        running = {*tile.reductions, *tile.variables}
        selects = [node for node in walk(*tile.work.values) if isinstance(node, Select)]
        for test in (test for node in selects for test in conjuncts(node.args[0])) if tile.reductions else ():
            if isinstance(test, Negative):
                outer, inner = test.form.partition(lambda term: term.variables.isdisjoint(running))
                if (worst := outer + inner.bounds[1]).bounds[0] < 0:
                    found[test.form] = worst
        return found

    def _version(self, work: Work, shape: Sequence[int], scope: Scope, unroll: bool) -> Code:
        points = list(self._points(work, shape))
        if work.reducer is None:
            stores = [(t, value, lane) for point, lane in points for t, value in zip(point.targets, point.values)]
            return joined(self._store(*store) for store in stores)
        reducer, along = work.reducer, self.tile.lane in self.tile.reductions
        held = [_registers(f"acc{n}", point, lane) for n, (point, lane) in enumerate(points)]
        code = joined(
            self._declare(register, start, lane)
            for (point, lane), registers in zip(points, held)
            for register, start in zip(registers, reducer.identity if self.fresh else point.targets)
        )
        updates = self._updates(reducer, points, held)
        if along:
            code += self._along_reduction(reducer, points, held, updates, scope)
        else:
            code += nested(self.tile.reductions, scope, lambda _: updates, self.prelude, unroll)
        for (point, lane), registers in zip(points, held):
            code += joined(self._store(target, register, lane) for target, register in zip(point.targets, registers))
        return code

    def _points(self, work: Work, shape: Sequence[int]) -> Iterator[Point]:
        tile = self.tile
        cuts = [_vectors(size, tile.width if v is tile.lane else 1) for v, size in zip(tile.variables, shape)]
        for place in itertools.product(*cuts):
            lane = Variable("lane", math.prod(lanes for _, lanes in place))
            values = {v: lane.value * (lanes > 1) + start for v, (start, lanes) in zip(tile.variables, place)}
            yield replace(work, limits=[]).specialised(values), lane

    def _along_reduction(
        self, reducer: Reducer, points: list[Point], held: list[tuple[Expr, ...]], updates: Code, scope: Scope
    ) -> Code:
        """Vectors of partial results run along the last reduction loop; they are combined at the end."""
        *outer, last = self.tile.reductions
        lane = Variable("lane", self.tile.width)
        ways = max(min(_PARTIAL_SUMS // len(points), last.extent // lane.extent), 1)
        parts = [[_registers(f"part{n}w{w}", p, lane) for w in range(ways)] for n, (p, _) in enumerate(points)]

        def sweep(scope: Scope) -> Code:
            start, stop, inside = bounds(last, scope, self.prelude)
            code = Code([f"int64_t {last} = {start};"])
            for count in dict.fromkeys([ways, 1]) if not inside.limits else ():
                places = [{last: last.value + lane.value + way * lane.extent} for way in range(count)]
                vectors = [(point.specialised(place), lane) for place in places for point, _ in points]
                body = self._updates(reducer, vectors, [part[way] for way in range(count) for part in parts])
                step = count * lane.extent
                code += body.under(f"for (; {last} + {step} <= {stop}; {last} += {step})")
            return code + guarded(inside, lambda _: updates).under(
                f"for (; {last} < {stop}; {last}++)", weight=math.inf
            )

        code = joined(self._declare(way[0], reducer.identity[0], lane) for part in parts for way in part)
        code += nested(outer, scope, sweep, self.prelude)
        for part, registers in zip(parts, held):
            code += self._store(part[0][0], _folded(reducer, [way[0] for way in part]), lane) if ways > 1 else Code()
            lanes = [at_lane(part[0][0], lane, n) for n in range(lane.extent)]
            code += self._store(registers[0], _folded(reducer, [*lanes, registers[0]]), _SCALAR)
        return code

    def _updates(self, reducer: Reducer, points: list[Point], held: list[tuple[Expr, ...]]) -> Code:
        """One step of the reductions. A vector that several points read is loaded once, just before its first use."""
        reads = [
            {e: self.printer.value(e, lane) for e in _always_read(work) if varies(e, lane) and e.dtype != "bool"}
            for work, lane in points
        ]
        uses = Counter(text for each in reads for text in set(each.values()))
        code, names = Code(), dict[str, str]()
        for (work, lane), registers, read in zip(points, held, reads):
            loaded: dict[Expr, Expr] = {}
            for element, text in read.items():
                if uses[text] > 1 and text not in names:
                    names[text] = f"in{len(names)}"
                    fills = 16 <= lane.extent * bytes_of(computed(element.dtype)) <= 64
                    value = self.prelude.call("keep", element.dtype, lane.extent, text) if fills else text
                    line = f"const {self.prelude.type(element.dtype, lane.extent)} {names[text]} = {value};"
                    code += Code([line], text.count("[") / 2)
                if text in names:
                    loaded[element] = Register(names[text], element.dtype, Position(lane.value))
            values = tuple(_replaced(value, loaded) for value in work.values)
            code += self._update(reducer, (replace(work, values=values), lane), registers)
        return code

    def _update(self, reducer: Reducer, point: Point, registers: tuple[Expr, ...]) -> Code:
        work, lane = point
        combined = reducer.combine(registers, work.values)
        values = [select(work.where, new, old, lazy=True) for new, old in zip(combined, registers)]
        if len(values) == 1:
            return self._store(registers[0], values[0], lane)
        staged = _registers("next", work, lane)  # each result may read all the running values
        code = joined(self._declare(register, value, lane) for register, value in zip(staged, values))
        return (code + joined(self._store(old, new, lane) for old, new in zip(registers, staged))).under("")

    def _declare(self, register: Expr, value: Expr, lane: Variable) -> Code:
        code = self._store(register, value, lane)
        return Code([f"{self.prelude.type(register.dtype, lane.extent)} {code.lines[0]}"], code.weight)

    def _store(self, target: Expr, value: Expr, lane: Variable) -> Code:
        lines = self.printer.store(target, value, lane)
        text = "".join(lines)  # accesses and branches are what the compiler spends its time on
        return Code(lines, max(text.count("[") / 2 + 3 * text.count("?"), value.size / 12, 0.5))


def _registers(name: str, work: Work, lane: Variable) -> tuple[Expr, ...]:
    at, several = [Position(lane.value)] * (lane.extent > 1), len(work.values) > 1
    return tuple(Register(name + f"v{n}" * several, value.dtype, *at) for n, value in enumerate(work.values))


def _always_read(work: Work) -> list[Element]:
    """The elements that an update reads under no condition."""

    seen: set[int] = set()

    def visit(node: Expr) -> list[Element]:
        if id(node) in seen:
            return []
        seen.add(id(node))
        if isinstance(node, Element):
            return [node]
        return [] if isinstance(node, Select) or node.dtype == "bool" else [e for arg in node.args for e in visit(arg)]

    return [element for value in work.values for element in visit(value)] if isinstance(work.where, Const) else []


def _replaced(root: Expr, nodes: dict[Expr, Expr]) -> Expr:
    return rewrite(root, lambda node: nodes.get(node, node))


def _folded(reducer: Reducer, values: list[Expr]) -> Expr:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return reducer.combine((_folded(reducer, values[:half]),), (_folded(reducer, values[half:]),))[0]


def _vectors(count: int, width: int) -> list[tuple[int, int]]:
    """The start and lanes of vectors that cover `count` elements. The last may overlap the one before it."""
    width = min(width, 1 << (count.bit_length() - 1))
    whole = [(start, width) for start in range(0, count - width + 1, width)]
    last = 1 << (count % width - 1).bit_length()
    return whole + [(count - last, last)] * (count % width > 0)


def _values(form: Linear, limit: int) -> set[int]:
    """A set that holds every value of a form strictly between 0 and `limit`."""
    sums, rest = {form.constant}, form - form.constant
    for term, c in sorted(form.terms.items(), key=lambda item: -abs(item[1])):
        rest -= Linear({term: c})
        low, high = 1 - rest.bounds[1], limit - 1 - rest.bounds[0]
        first, last = sorted(c * end for end in term.bounds)
        steps = [range(max(t + first, low + (t - low) % abs(c)), min(t + last, high) + 1, abs(c)) for t in sums]
        if sum(map(len, steps)) > 4096:
            return set(range(1, limit))
        sums = set().union(*steps)
    return {total for total in sums if 0 < total < limit}
