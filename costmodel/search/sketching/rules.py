"""Sketch rules: what may be done to one stage.

A rule is a function `(sketch, stage, choose) -> bool`. Stages are offered to the rules from the outputs back to the
inputs, and a rule that returns True has settled the stage. Where there are several ways to go on, it calls
`choose(question, options)`, which returns one option; the first is the default.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from costmodel.graph.inlining import kept_apart
from costmodel.schedule.sketch import Sketch
from costmodel.schedule.stage import Iterator, Stage

Choose = Callable[[str, Sequence[Any]], Any]
Rule = Callable[[Sketch, Stage, Choose], bool]

CONSTANT_INDICES = "auto_scheduler_simplify_const_tensor_indices"


def consumers(sketch: Sketch, stage: Stage) -> list[Stage]:
    """The stages that read `stage`, seen through those that are inlined."""
    found: dict[Stage, None] = {}
    waiting = sketch.state.readers(stage)[::-1]
    while waiting:
        if (reader := waiting.pop()) not in found:
            found[reader] = None
            waiting += sketch.state.readers(reader)[::-1] if reader.inlined else ()
    return [reader for reader in found if not reader.inlined]


def may_inline(sketch: Sketch, stage: Stage) -> bool:
    return not (stage.definition.reducer or stage.op in kept_apart(sketch.graph))


def is_argument(sketch: Sketch, stage: Stage) -> bool:
    """The caller sees the stage's tensor, so all of it must be stored."""
    graph = sketch.graph
    return graph.analysis.is_output(stage.op) or any(tensor in graph.outputs for tensor in stage.op.outputs)


def fresh(sketch: Sketch, name: str) -> str:
    """Make a name that no knob has, by adding primes to `name`."""
    return fresh(sketch, name + "'") if any(knob.name == name for knob in sketch.knobs) else name


def open_split(sketch: Sketch, loop: Iterator, count: int, owner: Stage | None = None) -> list[Iterator]:
    """Split by `count` knobs, named after `owner` so that they mean the same with and without a cache stage."""
    label = f"{(owner or loop.stage).name}.{loop.name}"
    return sketch.split(loop, *(1 if loop.size == 1 else fresh(sketch, f"{label}.{n + 1}") for n in range(count)))


def fused(sketch: Sketch, loops: Sequence[Iterator]) -> Iterator:
    return sketch.fuse(*loops) if len(loops) > 1 else loops[0]


def tile(sketch: Sketch, stage: Stage, structure: str, owner: Stage) -> list[list[Iterator]]:
    """Multi-level tiling: the loops at each level of a structure such as SSRSRS (spatial, reduction)."""
    levels: list[list[Iterator]] = [[] for _ in structure]
    for loop in sketch.loops(stage):
        places = [n for n, letter in enumerate(structure) if letter == "SR"[loop.reduce]]
        for place, part in zip(places, open_split(sketch, loop, len(places) - 1, owner)):
            levels[place].append(part)
    sketch.reorder(*(loop for level in levels for loop in level))
    return levels


def fuse_into(sketch: Sketch, work: Stage, host: Stage, like: list[Iterator], depth: int) -> list[list[Iterator]]:
    """Give `host` the outer `depth` levels of the tiled `work`, and compute `work` there. Returns the host's levels."""
    parts = [sketch.follow_split(loop, source, depth) for loop, source in zip(sketch.loops(host), like)]
    levels = [list(level) for level in zip(*parts)]
    sketch.reorder(*(loop for level in levels for loop in level))
    sketch.compute_at(work, levels[depth - 1][-1])
    return levels


def elementwise_consumer(sketch: Sketch, stage: Stage) -> Stage | None:
    """The one stage that reads `stage`, if it does so element by element and no rule has changed it."""
    found, graph = consumers(sketch, stage), sketch.graph
    if len(found) != 1 or is_argument(sketch, stage):
        return None
    (reader,) = found
    untouched = reader.op in graph.ops and not (reader.op.reducer or reader.relations or reader.attach)
    return reader if untouched and graph.analysis.elementwise_match(stage.op, reader.op) else None


def needs_tiling(sketch: Sketch, stage: Stage) -> bool:
    return sketch.graph.analysis.needs_multi_level_tiling(stage.op)


def reduction_dominates(sketch: Sketch, stage: Stage, workers: int, least: int) -> bool:
    """Whether it may pay to share out a reduction: it is longer than `least`, or tiled with too few outputs for
    `workers`.
    """
    outputs, length = math.prod(stage.op.shape), math.prod(axis.extent for axis in stage.op.reduce_axis)
    return outputs < length and outputs <= workers if needs_tiling(sketch, stage) else length > least


def inline(sketch: Sketch, stage: Stage, choose: Choose) -> bool:
    """Inline a cheap elementwise stage; on a GPU, any that does not reduce."""
    if not may_inline(sketch, stage) or is_argument(sketch, stage):
        return False
    if not (sketch.target.gpu or sketch.graph.analysis.is_strictly_inlineable(stage.op)):
        return False
    sketch.compute_inline(stage)
    return True


def unroll_constant_matrix(sketch: Sketch, stage: Stage, choose: Choose) -> bool:
    """Unroll the loops that index a constant matrix (Winograd's transforms), and tile the others outside them."""
    if CONSTANT_INDICES not in stage.op.attrs:
        return False
    tiles, inner = [], []
    for loop in sketch.loops(stage):
        if loop.name in stage.op.attrs[CONSTANT_INDICES]:
            sketch.unroll(loop)
            inner.append(loop)
        elif loop.reduce:
            inner.append(loop)
        else:
            tiles.append(open_split(sketch, loop, 1))
    if order := [*(loop for level in zip(*tiles) for loop in level), *inner]:
        sketch.reorder(*order)
    return True
