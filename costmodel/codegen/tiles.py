"""Choosing a stage's register tile: which of its innermost loops become vectors and straight-line code.

A tile that is too large for the registers is cut into pieces, each of which runs the innermost reduction loops. That
keeps the order in which each element is summed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from costmodel.codegen.linear import Linear, Quotient, Variable
from costmodel.codegen.prelude import computed
from costmodel.codegen.work import Element, Limit, Names, Work, elements, negative, specialised, varies
from costmodel.graph.evaluate import operator_of
from costmodel.graph.ir.dtypes import bytes_of
from costmodel.graph.ir.expr import Call, Select, walk
from costmodel.hardware.description import Hardware

_LATENCY = 8
"""Independent multiply-adds that keep a core busy."""

_LARGE_EXPRESSION = 40


@dataclass(frozen=True)
class Tile:
    """A register tile and the loops around it.

    `work.steps` run outside. Within them the `reductions` loop over a statement for every point of `variables`.

    Vectors of `width` lanes lie along `lane`: one of the variables, or the last reduction.
    """

    work: Work
    reductions: list[Variable]
    variables: list[Variable]
    lane: Variable | None
    width: int


def plan(work: Work, hardware: Hardware, names: Names) -> Tile:
    width = max(hardware.vector_bytes // max(bytes_of(computed(value.dtype)) for value in work.values), 1)
    outer, reductions, spatial = _innermost(work, width)
    work, lane = _choose_lane(work, reductions, spatial, width)
    last = outer[-1] if outer else None
    if lane is None and not spatial and isinstance(last, Variable) and _can_lend(work, last, reductions, width):
        lane, spatial, outer = last, [last], outer[:-1]
    chosen = [lane] if lane and not lane.reduce else []
    for variable in reversed(spatial if reductions else ()):
        if variable is not lane and len(chosen) < 4 and _fits(work, variable, chosen):
            chosen.append(variable)
    if reductions:
        sizes = _register_sizes(work, chosen, lane, width, hardware.vector_registers)
    else:
        sizes = [_strip_size(work, variable, width) for variable in chosen]
    size_of, variables = dict(zip(chosen, sizes)), []
    for variable in spatial:
        size = size_of.get(variable, 1)
        if size == 1:
            outer.append(variable)
            lane = None if variable is lane else lane
            continue
        inner = variable
        if size < variable.extent or variable.parallel:
            piece = replace(variable, name=names.loop(variable.name), extent=-(-variable.extent // size))
            inner = Variable(variable.name, size)
            value = piece.value * size + inner.value
            work = work.specialised({variable: value})
            work = replace(work, limits=work.limits + [Limit(value - variable.extent)] * (variable.extent % size > 0))
            outer += [piece] * (piece.extent > 1)
        lane = inner if variable is lane else lane
        variables.append(inner)
    variables.sort(key=lambda variable: -variable.extent / (width if variable is lane else 1))  # fewest live operands
    return Tile(_with_conditions(replace(work, steps=outer), reductions, variables), reductions, variables, lane, width)


def _innermost(work: Work, width: int) -> tuple[list[Variable | Work], list[Variable], list[Variable]]:
    """The outer steps, then a run of reduction loops, then the spatial loops inside those.

    If those do not fill one vector, the spatial loops just outside the reductions join them.
    """
    outer, free = list(work.steps), list[Variable]()
    while outer and isinstance(last := outer[-1], Variable) and not last.parallel:
        free.insert(0, last)
        outer.pop()
    free.sort(key=lambda variable: variable.vector and not variable.reduce)
    runs: tuple[list[Variable], list[Variable]] = [], []
    for reduce in (False, True):
        while free and free[-1].reduce == reduce:
            runs[reduce].insert(0, free.pop())
    if runs[True] and math.prod(variable.extent for variable in runs[False]) < width:
        while free and not free[-1].reduce:
            runs[False].insert(0, free.pop())
    return outer + free, runs[True], runs[False]


def _choose_lane(
    work: Work, reductions: list[Variable], spatial: list[Variable], width: int
) -> tuple[Work, Variable | None]:
    """The loop along which most accesses are contiguous. It absorbs the loops that continue it in memory."""
    options = [variable for variable in reversed(spatial) if _fits(work, variable, [])]

    def cost(variable: Variable) -> float:
        stores = sum(not _contiguous(target, variable, width) for target in elements(*work.targets))
        gathers = _gathers(work, variable, width) + (0.1 if reductions else 1) * stores
        return (1 + 2 * gathers) / min(variable.extent, width)

    lane = min(options, key=cost, default=None)
    if reductions and work.reducer and operator_of(work.reducer) and (lane is None or _gathers(work, lane, width)):
        along = reductions[-1]
        if {element.stride(along) for element in elements(*work.values, work.where)} - {0} == {1}:
            work, along = _merge(work, along, reductions)
            if along.extent >= width * (1 if lane is None else 4):
                return work, along
    return _merge(work, lane, spatial) if lane and _pays(work, lane, reductions, width) else (work, None)


def _pays(work: Work, lane: Variable, reductions: list[Variable], width: int) -> bool:
    """Vectors gain nothing if they are only gathered and added, or only scattered."""
    if any(isinstance(node, Call) for node in walk(*work.values)):
        return True
    if reductions:
        return lane.vector or len(elements(*work.values)) != 1 or not _gathers(work, lane, width)
    return all(_contiguous(elements(target)[-1], lane, width) for target in work.targets)


def _can_lend(work: Work, loop: Variable, reductions: list[Variable], width: int) -> bool:
    """Whether the loop just outside a stage's innermost ones can give the lanes that those lack."""
    if loop.reduce or not _fits(work, loop, []) or (reductions and loop.parallel and loop.extent < 2 * width):
        return False
    return not _gathers(work, loop, width) if reductions else _pays(work, loop, reductions, width)


def _strip_size(work: Work, lane: Variable, width: int) -> int:
    """The elements that one iteration of an elementwise loop covers: a few vectors, and without a tail if possible."""
    plain = not any(isinstance(node, Select | Call) for node in walk(*work.values))
    most = 4 if plain and not _gathers(work, lane, width) else 2
    most = 1 if sum(value.size for value in work.values) > _LARGE_EXPRESSION else most
    if lane.extent <= most * width:
        return lane.extent
    return next((n for n in range(most, 0, -1) if lane.extent % (n * width) == 0), min(most, 2)) * width


def _contiguous(element: Element, variable: Variable, width: int) -> bool:
    stride = element.stride(variable)
    if stride is None:  # a quotient may still be constant within each vector
        lane, piece = Variable("", min(width, variable.extent)), Variable("", -(-variable.extent // width))
        stride = elements(specialised(element, {variable: piece.value * width + lane.value}))[-1].stride(lane)
    return stride in (0, 1)


def _gathers(work: Work, variable: Variable, width: int) -> int:
    return sum(not _contiguous(element, variable, width) for element in elements(*work.values))


def _fits(work: Work, variable: Variable, chosen: Sequence[Variable]) -> bool:
    """Whether every limit on `variable` just shortens it, whatever the rest of the tile does."""
    forms = [form for form, reduce in work.limits if not reduce and variable in form.variables]
    return all(form.stride(variable) == 1 and form.variables.isdisjoint(chosen) for form in forms)


def _merge(work: Work, inner: Variable, loops: list[Variable]) -> tuple[Work, Variable]:
    """Fuse into `inner` each of `loops` that only ever counts whole runs of it. Changes `loops` to match."""

    def continues(form: Linear, outer: Variable) -> bool:
        bases = [term.base for term in form.terms if isinstance(term, Quotient)]
        here = form.terms.get(outer, 0) == form.terms.get(inner, 0) * inner.extent
        return here and all(continues(base, outer) for base in bases)

    for outer in loops[::-1]:
        if outer is not inner and outer in loops and all(continues(form, outer) for form in work.forms):
            merged = replace(inner, extent=inner.extent * outer.extent)
            work = work.specialised({outer: Linear(), inner: merged.value})
            loops[:] = [merged if loop is inner else loop for loop in loops if loop is not outer]
            inner = merged
    return work, inner


def _register_sizes(work: Work, chosen: list[Variable], lane: Variable | None, width: int, registers: int) -> list[int]:
    """The extents of the piece that takes the fewest cycles in all, by a count of multiply-adds and loads."""
    units = [width if variable is lane else 1 for variable in chosen]
    extents = [-(-variable.extent // unit) for variable, unit in zip(chosen, units)]
    most_of = [max(n // 8, 1) if v.parallel else n for v, n in zip(chosen, extents)]  # leave pieces for the threads
    reads = [
        ([varies(element, v) for v in chosen], 1 if lane is None or _contiguous(element, lane, width) else 2 * width)
        for element in elements(*work.values)
    ]
    most = registers // len(work.values) - 2
    if sum(value.size for value in work.values) > _LARGE_EXPRESSION:
        most = min(most, 4)
    if lane and any(e.stride(lane) is None and not _contiguous(e, lane, width) for e in elements(*work.values)):
        most = min(most, 2)  # a division for every lane is slow to run and slower to compile

    def cycles(counts: Sequence[int]) -> float:
        held = math.prod(counts)
        loads = [math.prod(n for n, moves in zip(counts, moving) if moves) for moving, _ in reads]
        reused = sorted(count for count in loads if count < held)
        spills = max(held + sum(reused[:-1]) + 1 - registers, 0)
        traffic = sum(count * price for count, (_, price) in zip(loads, reads)) + 4 * spills
        return max(held, traffic, _LATENCY) + 0.2 * traffic

    def total(counts: tuple[int, ...]) -> float:
        pieces: list[tuple[int, tuple[int, ...]]] = [(1, ())]
        for extent, count in zip(extents, counts):
            cuts = [(extent // count, count)] + [(1, extent % count)] * (extent % count > 0)
            pieces = [(times * more, (*shape, size)) for times, shape in pieces for more, size in cuts]
        return sum(times * cycles(shape) for times, shape in pieces) * (1 + 0.02 * len(pieces))

    best = min(_shapes(most_of, max(most, 1)), key=total)
    return [min(count * unit, variable.extent) for count, unit, variable in zip(best, units, chosen)]


def _shapes(extents: list[int], most: int) -> Iterator[tuple[int, ...]]:
    if not extents:
        yield ()
        return
    for count in range(min(extents[0], most), 0, -1):
        yield from ((count, *rest) for rest in _shapes(extents[1:], most // count))


def _with_conditions(work: Work, reductions: list[Variable], variables: list[Variable]) -> Work:
    """A limit on updates that does not end at a reduction loop, as after rfactor, becomes part of `where`."""
    order = [step for step in work.steps if isinstance(step, Variable)] + reductions + variables
    limits, where = [], work.where
    for limit in work.limits:
        last = next((variable for variable in reversed(order) if variable in limit.form.variables), None)
        if limit.reduce and not (last and last.reduce):
            where = negative(limit.form) & where
        else:
            limits.append(limit)
    return replace(work, limits=limits, where=where)
