"""Which knob to move which way: the score's slope, checked by scoring the neighbouring schedules."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from costmodel.features.core.batching import in_chunks
from costmodel.features.core.compiling import jitted
from costmodel.hardware.description import Hardware
from costmodel.lowering.tabulation.tabulate import tables_of
from costmodel.model.model import Model, evaluate
from costmodel.schedule.knobs import groups_of
from costmodel.schedule.lattice import lengths
from costmodel.schedule.sketch import Schedule
from costmodel.schedule.stage import Iterator
from costmodel.schedule.state import State
from costmodel.schedule.steps import Pragma, Split, knob_count

Move = dict[int, int]
"""New values by knob. The first is the knob that is moved; another makes room for it."""

_LEAST_GAIN = 0.005


def _with_slopes(design: Any, weights: Any, machine: Any, tables: Any, knobs: Any) -> Any:
    def total(knobs: Any) -> Any:
        scored = evaluate(design, weights, machine, tables, knobs)
        return scored.score.sum(), scored

    slopes, scored = jax.grad(total, has_aux=True)(knobs)
    return scored.score, scored.valid, slopes.T


def advise(model: Model, schedule: Schedule, hardware: Hardware, moves: list[Move]) -> dict[str, Any]:
    """What `advice_from` makes of these moves of a loop nest's schedule."""
    sketch, now = schedule.sketch, schedule.knobs
    kernel = partial(jitted(_with_slopes, 0, (0,)), model.design, model.weights, model.machine(sketch, hardware))
    scores, valid, gradients = in_chunks(kernel, tables_of(sketch), moved(now, moves), 32)
    return advice_from([knob.name for knob in sketch.knobs], _loops(schedule), now, moves, scores, valid, gradients[0])


def moved(now: Sequence[int], moves: list[Move]) -> np.ndarray:
    """The knobs as they are, and then after each move."""
    return np.array([[move.get(n, value) for n, value in enumerate(now)] for move in ({}, *moves)], np.float32)


def advice_from(
    names: Sequence[str],
    loops: list[str],
    now: Sequence[int],
    moves: list[Move],
    scores: Any,
    valid: Any,
    gradient: Any,
) -> dict[str, Any]:
    """The `score`, each knob's `slope` for a doubling, and the `advice`: for each knob its best move that is within
    the target's limits and raises the score, most gain first. `scores` and `valid` are those of `moved`."""
    slopes = [float(slope) * value * math.log(2) for slope, value in zip(gradient, now)]
    best: dict[int, dict[str, Any]] = {}
    for move, gain, fits in sorted(zip(moves, (scores[1:] - scores[0]).tolist(), valid[1:]), key=lambda row: -row[1]):
        (knob, value), *others = move.items()
        if fits and gain >= _LEAST_GAIN and knob not in best:
            best[knob] = {
                "knob": names[knob],
                "loop": loops[knob],
                "from": now[knob],
                "to": value,
                "also": {names[n]: new for n, new in others},
                "expected": sum(slopes[n] * math.log2(max(new, 1) / max(now[n], 1)) for n, new in move.items()),
                "gain": gain,
            }
    return {
        "score": float(scores[0]),
        "knobs": [
            {"knob": name, "loop": loop, "value": value, "slope": slope}
            for name, loop, value, slope in zip(names, loops, now, slopes)
        ],
        "advice": list(best.values()),
    }


def _loops(schedule: Schedule) -> list[str]:
    """For each knob, its loop as the printed nest names it, and what that loop does."""
    state, made = State(schedule.sketch.graph), list[tuple[Iterator | None, str]]()
    for opened, step in zip(schedule.sketch.steps, schedule.state.steps):
        stage = state.stages[step.stage]
        whole = stage.loops[step.loop] if isinstance(step, Split | Pragma) and stage.loops else None
        state.apply(step)
        if isinstance(opened, Split) and whole:
            parts = stage.loops[opened.loop : opened.loop + len(opened.lengths) + 1]
            for level, length in enumerate(opened.lengths, int(opened.inner_to_outer)):
                axis = f"{'reduction' if whole.reduce else 'axis'} {whole.name}" + f" of {whole.size}" * bool(
                    whole.size
                )
                made += [(parts[level], f"level {level + 1} of {len(parts)} of {axis}")] * (length is None)
        elif knob_count(opened):
            made.append((whole, "the unroll depth inside it"))
    return [
        f"{loop.name} in {loop.stage.name}: {role}" + f", {loop.kind.name.lower()}" * bool(loop.kind)
        if loop
        else "none"
        for loop, role in made
    ]


def neighbours(schedule: Schedule) -> Iterable[Move]:
    """Each knob's next valid value down and up. Where a split has no room left, another of its tiles gives way."""
    now = schedule.knobs
    for group in groups_of(schedule.sketch):
        for knob, cap in zip(group.columns, group.caps):
            others = [n for n in group.columns if n != knob]
            room = -(-group.extent // math.prod(now[n] for n in others))
            values = group.depths or lengths(room, cap, group.exact)
            below, above = [v for v in values if v < now[knob]], [v for v in values if v > now[knob]]
            yield from ({knob: value} for value in below[-1:] + above[:1])
            for n in () if above else others:
                factor = next((f for f in range(2, min(now[n], cap // now[knob]) + 1) if now[n] % f == 0), None)
                if factor:
                    yield {knob: now[knob] * factor, n: now[n] // factor}
