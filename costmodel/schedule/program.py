"""From a tape to a register program: levels of independent instructions, which the extractor runs in order."""

import heapq
from typing import NamedTuple

import numpy as np

from costmodel.schedule.scalar import DIVIDES, KNOB, LESS, Symbol, Tape, Value
from costmodel.schedule.tables import LANES

_LARGEST = 2**100  # keeps products of constants finite in float32


class Program(NamedTuple):
    """`registers` says where each value asked for ends up. No result after `sloped_levels` has a gradient."""

    constants: np.ndarray
    wrapped: np.ndarray
    levels: np.ndarray
    registers: np.ndarray
    sloped_levels: int


def assemble(tape: Tape, wanted: list[Value]) -> Program:
    """The instructions that `wanted` needs, and no others."""
    distinct = dict.fromkeys(wanted)
    sloped = _sloped(tape)
    levels = _levels(tape, [value for value in distinct if isinstance(value, Symbol)], sloped) if tape.symbols else []
    operands = [arg for level in levels for symbol in level for arg in symbol.args]
    head = dict.fromkeys([0, 1, *tape.knobs, *(value for value in (*distinct, *operands) if isinstance(value, int))])
    register: dict[Value, int] = {value: n for n, value in enumerate(head)}
    code = np.zeros((len(levels), LANES, 4), np.int32)
    for n, level in enumerate(levels):
        code[n, : len(level)] = [(symbol.op, *map(register.get, symbol.args), 0, 0)[:4] for symbol in level]
        register.update((symbol, len(head) + n * LANES + lane) for lane, symbol in enumerate(level))
    numbers = [max(-_LARGEST, min(value, _LARGEST)) if isinstance(value, int) else 1 for value in head]
    return Program(
        np.array(numbers, np.float32),
        np.array([number & 0xFFFFFFFF for number in numbers], np.uint32).view(np.int32),
        code,
        np.fromiter(map(register.__getitem__, wanted), np.int32, len(wanted)),
        max((n for n, level in enumerate(levels, 1) if any(sloped[symbol.number] for symbol in level)), default=0),
    )


def _sloped(tape: Tape) -> list[bool]:
    """Which symbols depend on a knob other than through a flag that jumps."""
    sloped: list[bool] = []
    for symbol in tape.symbols:
        inherited = any(isinstance(arg, Symbol) and sloped[arg.number] for arg in symbol.args)
        sloped.append(symbol.op == KNOB or (inherited and symbol.op not in (LESS, DIVIDES)))
    return sloped


def _levels(tape: Tape, wanted: list[Symbol], sloped: list[bool]) -> list[list[Symbol]]:
    """List scheduling. Of the instructions that are ready, those that a gradient needs go first, so that its pass is
    short; then those with the longest chain of dependants."""
    height = [0] * len(tape.symbols)
    waiting = [0] * len(tape.symbols)
    users: list[list[int]] = [[] for _ in tape.symbols]
    for symbol in wanted:
        height[symbol.number] = 1 + len(height) * sloped[symbol.number]
    ready = []
    for symbol in reversed(tape.symbols):
        n = symbol.number
        if height[n] and symbol.op != KNOB:
            for arg in symbol.args:
                if isinstance(arg, Symbol) and arg.op != KNOB:
                    height[arg.number] = max(height[arg.number], height[n] + 1)
                    users[arg.number].append(n)
                    waiting[n] += 1
            if not waiting[n]:
                ready.append((-height[n], n))
    heapq.heapify(ready)
    levels = []
    while ready:
        level = [heapq.heappop(ready)[1] for _ in range(min(LANES, len(ready)))]
        levels.append([tape.symbols[n] for n in level])
        for user in (user for n in level for user in users[n]):
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (-height[user], user))
    return levels
