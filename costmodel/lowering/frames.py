"""Each stage's own loops and the loops around it, before bounds are inferred, for one state or for a whole family.

In a family, a stage has every loop that any of the schedules gives it. Flags say which iterators are fused into each
loop, and which loops of other stages lie around the stage. Where a flag is 0 the extent is 1, and the loop is masked.
A loop's annotation may differ from schedule to schedule.
"""

from typing import NamedTuple

import numpy as np

from costmodel.schedule.arith.batch import Vectors
from costmodel.schedule.arith.scalar import Value, choose
from costmodel.schedule.choices import FUSED, NO_PRAGMA, ROOT, Choices, attach_point, enclosing, looping
from costmodel.schedule.stage import Iterator, Stage
from costmodel.schedule.state import State
from costmodel.schedule.steps import BOUND, THREADS, Annotation

_PLACES_PER_STAGE = 2
"""Every stage of a family gets a place in the program for an initial store, and one for its update."""


class PendingLoop(NamedTuple):
    """A loop of a stage, before its bounds are inferred.

    `parts` are the iterators that may be fused into it, each with the flag that it is.
    """

    name: str
    annotation: Value
    reduce: bool
    unroll: Value | None
    parts: list[tuple[Iterator, Value]]


class OuterLoop(NamedTuple):
    """Loop number `position` of the stage `host`, with the flag that it lies around another stage."""

    host: Stage
    position: int
    encloses: Value


class Frame(NamedTuple):
    """One stage's own loops, the loops that may lie around it, and the flag that it is computed in another stage."""

    loops: list[PendingLoop]
    outer: list[OuterLoop]
    attached: Value


Frames = dict[Stage, Frame]
"""The frame of each stage that has loops. Readers come before the stages that they read."""


def frames_of(state: State) -> Frames:
    """The frames of one state."""
    frames: Frames = {}
    orders: dict[Stage, list[Iterator]] = {}
    for stage in reversed(looping(state).values()):
        orders[stage] = _loop_order(stage)
        point = attach_point(stage)
        outer: list[OuterLoop] = []
        if point:
            host, position = point
            count = orders[host].index(host.loops[position]) + 1
            outer = frames[host].outer + [OuterLoop(host, n, 1) for n in range(count)]
        loops = [
            PendingLoop(loop.name, loop.kind, loop.reduce, loop.unroll, [(part, 1) for part in loop.unfused()])
            for loop in orders[stage]
        ]
        frames[stage] = Frame(loops, outer, attached=1 if point else 0)
    return frames


def _loop_order(stage: Stage) -> list[Iterator]:
    """A stage's loops as they are lowered. If threads share a reduction, a thread's own part of it goes innermost."""
    if any(loop.reduce and loop.kind in THREADS for loop in stage.loops):
        return sorted(stage.loops, key=lambda loop: loop.reduce and loop.kind not in BOUND)
    return stage.loops


def family_frames(state: State, choices: dict[int, Choices], batch: Vectors) -> Frames:
    """The frames of a family, from its tiling structure and the choices of each stage, by stage number."""
    frames: Frames = {}
    anchors: dict[int, list[int]] = {}
    loops_around: dict[int, np.ndarray] = {}
    for number, own in reversed(choices.items()):
        stage = state.stages[number]
        loops_around[number] = enclosing(own, loops_around, len(state.stages))
        outer = _outer_loops(state, anchors, loops_around[number], batch)
        loops = _pending_loops(stage, own, batch)
        anchors[number] = list(loops)
        frames[stage] = Frame(list(loops.values()), outer, batch.value(own.host != ROOT))
    return frames


def _outer_loops(state: State, anchors: dict[int, list[int]], counts: np.ndarray, batch: Vectors) -> list[OuterLoop]:
    """The loops that lie around a stage in any schedule. `counts[host, schedule]` of the host's iterators do."""
    most = counts.max(1).tolist()
    least = counts.min(1).tolist()
    outer = []
    for host, host_anchors in anchors.items():
        for position, anchor in enumerate(host_anchors):
            if anchor < most[host]:
                encloses = 1 if anchor < least[host] else batch.value(counts[host] > anchor)
                outer.append(OuterLoop(state.stages[host], position, encloses))
    return outer


class _FusedRuns(NamedTuple):
    """The loop that each iterator ends up in, as `[iterator, schedule]`: its first and last iterator, and its kind."""

    first: np.ndarray
    last: np.ndarray
    kind: np.ndarray


def _fused_runs(kinds: np.ndarray) -> _FusedRuns:
    starts_loop = kinds != FUSED
    positions = np.broadcast_to(np.arange(len(kinds), dtype=np.int32)[:, None], kinds.shape)
    if starts_loop.all():
        return _FusedRuns(positions, positions, kinds)
    runs = _FusedRuns(positions.copy(), positions.copy(), kinds.copy())
    ever_fused = np.flatnonzero(~starts_loop.all(1)).tolist()
    for n in ever_fused:
        runs.first[n] = np.where(starts_loop[n], n, runs.first[n - 1])
        runs.kind[n] = np.where(starts_loop[n], runs.kind[n], runs.kind[n - 1])
    for n in reversed(ever_fused):
        runs.last[n - 1] = np.where(starts_loop[n], n - 1, runs.last[n])
    return runs


def _pending_loops(stage: Stage, choices: Choices, batch: Vectors) -> dict[int, PendingLoop]:
    """A stage's loops in order, by their anchors.

    The anchor of a loop is the position of its first iterator. A vector loop grows outwards, so its anchor is its last.
    Loops that differ only in their annotation, or in how many iterators they fuse, thus become one loop of the family.
    """
    count = len(stage.loops)
    runs = _fused_runs(choices.kinds)
    anchors = np.where(runs.kind == Annotation.VECTORIZE.value, runs.last, runs.first)
    may_join = np.zeros((count, count), bool)  # [anchor, iterator]
    may_join[anchors, np.arange(count)[:, None]] = True
    candidate_loops = may_join.sum(0).tolist()
    with_pragma = set(choices.pragma.tolist())
    loops: dict[int, PendingLoop] = {}
    for anchor, n in np.argwhere(may_join).tolist():
        iterator = stage.loops[n]
        joins = 1 if candidate_loops[n] == 1 else batch.value(anchors[n] == anchor)
        if anchor not in loops:
            loops[anchor] = PendingLoop(iterator.name, batch.value(runs.kind[anchor]), iterator.reduce, None, [])
        loop = loops[anchor]
        loop.parts.extend((part, joins) for part in iterator.unfused())
        if iterator.unroll is not None:
            alone = batch.value(runs.first[n] == runs.last[n])  # Fusing a loop loses its pragma.
            loop = _with_pragma(loop, joins * alone, iterator.unroll)
        if n in with_pragma:
            loop = _with_pragma(loop, joins * batch.value(choices.pragma == n), batch.value(choices.depth))
        loops[anchor] = loop
    return loops


def _with_pragma(loop: PendingLoop, flag: Value, depth: Value) -> PendingLoop:
    """The loop with an unroll pragma of this depth, in the schedules where the flag is set."""
    otherwise = NO_PRAGMA if loop.unroll is None else loop.unroll
    return loop._replace(unroll=choose(flag, depth, otherwise))


def family_order(state: State, choices: dict[int, Choices], batch: Vectors) -> dict[Stage, tuple[Value, Value]]:
    """For each stage of a family, the place in the program of its update and that of its initial store."""
    numbers = list(choices)
    host = np.array([own.host for own in choices.values()])  # [stage, schedule], as are all the arrays below
    outside = np.array([own.outside for own in choices.values()])

    # A stage takes up its own places, and those of all the stages that are computed inside it.
    places = np.full(host.shape, _PLACES_PER_STAGE)
    hosts = np.unique(host).tolist()
    for row, number in enumerate(numbers):
        if number in hosts:
            places[row] += (places * (host == number)).sum(0)

    # Within one host, the stages at outer loops come first. Those at the same loop keep their order.
    rank = outside * len(numbers) + np.arange(len(numbers))[:, None]
    start = np.zeros_like(places)
    order = {}
    for row, number in reversed(list(enumerate(numbers))):
        stage = state.stages[number]
        earlier_siblings = (host == host[row]) & (rank < rank[row])
        start[row] += (places * earlier_siblings).sum(0)
        update = start[row] + places[row] - 1
        initial = start[row].copy()
        if number in hosts:
            inside = host == number
            after_initial = outside > _first_reduction(stage)
            start += inside * (start[row] + after_initial)
            initial += (places * (inside & ~after_initial)).sum(0)
        order[stage] = batch.value(update), batch.value(initial)
    return order


def _first_reduction(stage: Stage) -> int:
    """The position of a stage's first reduction loop, or the number of its loops if it has none."""
    return next((n for n, loop in enumerate(stage.loops) if loop.reduce), len(stage.loops))
