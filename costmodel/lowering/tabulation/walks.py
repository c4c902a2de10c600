"""How a store really moves through a buffer's memory, which TVM's features only guess at."""

from costmodel.lowering.index import Index
from costmodel.lowering.loops import Digit, Loop
from costmodel.lowering.tabulation.access import present, uses
from costmodel.schedule.arith.scalar import Value, ceildiv, choose, maximum, minimum, nonzero

WARP = 32
_FAR = 1 << 40


def walk(indices: list[Index], allocated: list[Value]) -> dict[Loop, tuple[Value, Value]]:
    """For each loop of one access: how many different places it leads to, and the least distance between two."""
    digits: dict[Digit, Value] = {}
    opaque: dict[Loop, Value] = {}
    steps: dict[Loop, list[tuple[Value, Value]]] = {}
    stride: Value = 1
    for index, size in zip(reversed(indices), reversed(allocated)):
        for term, c in index.terms.items():
            if isinstance(term, Digit):
                digits[term] = maximum(digits.get(term, 0), nonzero(c))
            else:
                for loop in term.loops:
                    opaque[loop] = maximum(opaque.get(loop, 0), uses(term.base)[loop.depth] * nonzero(c))
        for loop, flag, step in _steps(index):
            steps.setdefault(loop, []).append((flag, step * stride))
        stride = stride * size
    reach: dict[Loop, Value] = {}
    for digit, flag in digits.items():
        reach[digit.loop] = reach.get(digit.loop, 1) * choose(flag, digit.extent, 1)
    for loop, flag in opaque.items():
        reach[loop] = choose(flag, loop.extent, reach.get(loop, 1))
    return {loop: (reach[loop], _least(options)) for loop, options in steps.items()}


def _steps(index: Index) -> list[tuple[Loop, Value, Value]]:
    found: list[tuple[Loop, Value, Value]] = []
    for term, c in index.terms.items():
        if isinstance(term, Digit):
            found.append((term.loop, present(term, c), abs(c)))
            continue
        for loop, flag, step in _steps(term.base):
            found.append((loop, flag * nonzero(c), abs(c) * (step if term.modulo else ceildiv(step, term.by))))
    return found


def _least(options: list[tuple[Value, Value]]) -> Value:
    """The least of the steps that are present.

    A lone one always counts, so a tile of 1 already has the step of a larger one.
    """
    if len(options) == 1:
        return options[0][1]
    least: Value = _FAR
    anything: Value = 0
    for flag, step in options:
        least, anything = minimum(least, choose(flag, step, _FAR)), maximum(anything, flag)
    return choose(anything, least, 1)


def warp_span(index: Index, threads: Loop, vector: Loop | None) -> Value:
    """The length of an index's range over the first warp of `threads`, and over the lanes of `vector`."""
    span: Value = 1
    for term, c in index.terms.items():
        if isinstance(term, Digit):
            if term.loop is threads:
                span = span + abs(c) * (minimum(term.extent, ceildiv(WARP, term.below)) - 1)
            elif term.loop is vector:
                span = span + abs(c) * (term.extent - 1)
        elif threads in term.loops or vector in term.loops:
            inner = warp_span(term.base, threads, vector)
            span = span + abs(c) * ((minimum(inner, term.by) if term.modulo else ceildiv(inner, term.by)) - 1)
    return span


def warp_places(indices: list[Index], threads: Loop) -> Value:
    """How many different elements the first warp of `threads` asks for at once."""
    digits: dict[Digit, Value] = {}
    opaque: Value = 0
    for index in indices:
        for term, c in index.terms.items():
            if isinstance(term, Digit) and term.loop is threads:
                digits[term] = maximum(digits.get(term, 0), nonzero(c))
            elif threads in term.loops:
                opaque = maximum(opaque, nonzero(c))
    places: Value = 1
    for digit, flag in digits.items():
        places = places * choose(flag, minimum(digit.extent, ceildiv(WARP, digit.below)), 1)
    return minimum(choose(opaque, threads.extent, places), WARP)


def outermost_period(indices: list[Index], allocated: list[Value], loop: Loop) -> Value:
    """The elements that the outermost part of a fused loop steps across: cores take turns within each such period."""
    found: list[tuple[Digit, Value, Value]] = []
    stride: Value = 1
    for index, size in zip(reversed(indices), reversed(allocated)):
        found += [(term, c, stride) for term, c in index.terms.items() if isinstance(term, Digit) and term.loop is loop]
        stride = stride * size
    period = stride
    for digit, c, step in sorted(found, key=lambda each: each[0].rank, reverse=True):
        period = choose(present(digit, c), abs(c) * step * digit.extent, period)
    return period


def thread_digits(indices: list[Index], allocated: list[Value], threads: Loop) -> list[list[Value]]:
    """Three lists by dimension, such that thread `t` is at the address `sum(t // below % extent * step)`.

    Terms that divide or wrap a sum of loops are left out.
    """
    found: list[tuple[Value, Value, Value]] = []
    stride: Value = 1
    for index, size in zip(reversed(indices), reversed(allocated)):
        own = [(term, c) for term, c in index.terms.items() if isinstance(term, Digit) and term.loop is threads]
        found.append((own[0][0].below, own[0][0].extent, own[0][1] * stride) if own else (1, 1, 0))
        stride = stride * size
    return [[each[n] for each in found] for n in range(3)]
