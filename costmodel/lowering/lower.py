"""Lowering a schedule's stages to a loop nest. Readers go first, since they decide what their producers compute."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from costmodel.graph.ir.expr import Axis, Load, walk
from costmodel.graph.tensor import Operation
from costmodel.lowering.frames import Frames, PendingLoop, frames_of
from costmodel.lowering.index import ZERO, Index, Term
from costmodel.lowering.loops import Digit, Loop
from costmodel.lowering.nest import Guard, LoweredStage, Nest
from costmodel.lowering.region import Span, span_of, whole
from costmodel.schedule import rewrites
from costmodel.schedule.arith.scalar import Value, choose, less, maximum, product
from costmodel.schedule.sketch import Schedule
from costmodel.schedule.stage import Fusion, Iterator, Relation, Stage
from costmodel.schedule.state import MAX_LOOPS, State
from costmodel.schedule.steps import BOUND, THREAD_BLOCKS, Annotation
from costmodel.support.errors import CostModelError

_Reads = dict[LoweredStage, list[Load]]
"""The loads of one stage's tensors, by the stage that makes them."""

_WITHIN_THREAD_BLOCK = frozenset(BOUND) - frozenset(THREAD_BLOCKS)


@lru_cache(maxsize=64)
def nest_of(schedule: Schedule) -> Nest:
    """The loop nest that a schedule runs."""
    return lower(schedule.state)


def lower(state: State, as_featurised: bool = False, frames: Frames | None = None) -> Nest:
    """Inline stages, infer the bounds of the others, and build their loops.

    Args:
        state: The stages, with a schedule's steps applied.
        as_featurised: Whether to read constant matrices as 1, as TVM's features do.
        frames: A family's loops and attach points, in place of the state's own.
    """
    inline = rewrites.Inliner(state.inlined(), as_featurised)
    stages: dict[Operation, LoweredStage] = {}
    reads: dict[Operation, _Reads] = {}
    for stage, frame in (frames or frames_of(state)).items():
        outer = []
        depth = 0
        for host, position, encloses in frame.outer:
            loop = stages[host.op].loops[position].around(encloses, depth)
            outer.append(loop)
            if loop.real:
                depth += 1
        scope = stage.scope or _scope_under(outer)

        # A stage computes only what its readers need, except that an output at the root is computed whole.
        region = _Region([whole(extent) for extent in stage.shape], widened=False)
        if stage.op in reads:
            is_output = stage.op.outputs[0] in state.graph.outputs
            partial = frame.attached if is_output else 1
            if partial:
                needed = _needed_region(stage, outer, scope, reads[stage.op])
                spans = [
                    Span(part.start * partial, choose(partial, part.size, full.size))
                    for part, full in zip(needed.spans, region.spans)
                ]
                region = _Region(spans, needed.widened)

        lowered = LoweredStage(stage, inline(stage.definition), scope, outer, region.spans, widened=region.widened)
        _build_loops(lowered, frame.loops, depth, state.arithmetic.concrete)
        if outer and not frames:
            host_stage = stages[frame.outer[-1].host.op]
            host_stage.attached.setdefault(outer[-1], []).insert(0, lowered)
        for load in lowered.op.loads:
            reads.setdefault(load.tensor.op, {}).setdefault(lowered, []).append(load)
        stages[stage.op] = lowered
    return Nest(dict(reversed(stages.items())))


def _scope_under(outer: list[Loop]) -> str:
    """The memory in which a buffer lives if it is allocated inside these loops."""
    bound = {loop.kind for loop in outer if loop.kind in BOUND}
    if not bound:
        return "global"
    return "shared" if bound.isdisjoint(_WITHIN_THREAD_BLOCK) else "local"


def _sharing(scope: str) -> Collection[Annotation]:
    """The kinds of bound loop whose iterations all share one buffer of this scope."""
    if scope == "local":
        return ()
    return BOUND if scope == "global" else _WITHIN_THREAD_BLOCK


class _Region(NamedTuple):
    """A span for each dimension of a stage. `widened` is as in `LoweredStage`."""

    spans: list[Span]
    widened: bool


def _needed_region(stage: Stage, outer: list[Loop], scope: str, reads: _Reads) -> _Region:
    """What the readers need of a stage during one iteration of `outer`. Threads that share it count as running."""
    sharing = _sharing(scope)
    fixed = {loop.origin: loop for loop in outer if loop.kind not in sharing}
    shape = stage.shape
    region: list[Span] = []
    widened = False
    for reader, loads in reads.items():
        if outer:
            _check_encloses(stage, outer, reader)
        axes = reader.spans(_axes_in(tuple(loads)), fixed)
        for load in loads:
            spans = [(span_of(index, axes) or whole(size)).clipped(size) for index, size in zip(load.args, shape)]
            if region:
                widened = widened or any(old.parts != new.parts for old, new in zip(region, spans))
                region = [old.union(new) for old, new in zip(region, spans)]
            else:
                region = spans
    return _Region(region, widened)


@lru_cache(maxsize=4096)
def _axes_in(loads: tuple[Load, ...]) -> list[Axis]:
    return list(dict.fromkeys(node for node in walk(*loads) if isinstance(node, Axis)))


def _check_encloses(stage: Stage, outer: list[Loop], reader: LoweredStage) -> None:
    """Refuse a stage unless the loops around it lie around its reader too."""
    around_reader = {loop.origin: loop.encloses for loop in reader.outer + reader.loops}
    if any(less(around_reader.get(loop.origin, 0), loop.encloses) for loop in outer):
        raise CostModelError(
            f"{stage.name} is computed inside a loop that does not contain its reader {reader.stage.name}. "
            "Compute it further out, or at the root."
        )


def _build_loops(lowered: LoweredStage, pending_loops: list[PendingLoop], depth: int, concrete: bool) -> None:
    """Give a stage its loops, the values of its axes and its guards. `depth` real loops lie around it."""
    stage = lowered.stage
    sizes = {axis: span.size for axis, span in zip(lowered.op.axis, lowered.region)}
    extents = stage.extents(stage.domain | sizes)
    values: dict[Iterator, Index] = {}
    for pending in pending_loops:
        part_extents = [choose(joins, extents[part], 1) for part, joins in pending.parts]
        extent = product(part_extents)
        loop = Loop(pending.name, extent, pending.annotation, pending.reduce, pending.unroll, depth, concrete)
        lowered.loops.append(loop)
        if loop.real:
            depth += 1
        # A fused loop that is not split again counts through its parts exactly, so indices stay linear in them.
        for n, ((part, _), extent) in enumerate(zip(pending.parts, part_extents)):
            value = values.get(part, ZERO)
            if extent != 1:
                digit = Digit(loop, extent, product(part_extents[n + 1 :]), product(part_extents[:n]), n)
                value = value + Index({digit: 1})
            values[part] = value
    if depth > MAX_LOOPS:
        raise CostModelError(f"{stage.name} lies in {depth} loops; the limit is {MAX_LOOPS}. Use fewer splits.")
    _pass_up(stage.relations, extents, values, lowered)
    lowered.offsets = {axis: values[root] for axis, root in stage.roots.items()}
    _bind_axes(lowered)


def _bind_axes(lowered: LoweredStage) -> None:
    """Derive each axis's value from its offset, with a guard wherever the region may reach outside the tensor."""
    stage = lowered.stage
    for axis, (start, size) in zip(lowered.op.axis, lowered.region):
        value = start + lowered.offsets[axis]
        lowered.values[axis] = value
        extent = stage.domain[axis]
        if start is ZERO and size == extent:
            continue
        low, high = start.bounds()
        starts_early = less(low, 0)
        if starts_early:
            lowered.guards.append(Guard(value, 0, lower=True, reduce=False, active=starts_early))
        ends_late = less(extent, high + size)
        if ends_late:
            lowered.guards.append(Guard(value, extent, lower=False, reduce=False, active=ends_late))
    for axis in lowered.op.reduce_axis:
        lowered.values[axis] = lowered.offsets[axis].shifted(axis.start)
    for factoring in stage.factorings:  # The axes that rfactor replaced follow from those that it made.
        values = {iterator: lowered.values[axis] for iterator, axis in factoring.axis_of.items()}
        _pass_up(factoring.relations, factoring.extents, values, lowered)
        for axis, root in factoring.roots.items():
            lowered.values[axis] = values[root].shifted(axis.start)


def _pass_up(
    relations: list[Relation], extents: dict[Iterator, Value], values: dict[Iterator, Index], lowered: LoweredStage
) -> None:
    """Undo splits and fusions, last first, to give the earlier iterators values. A split that overshoots is guarded."""
    may_overshoot: dict[Iterator, Value] = {}
    for relation in reversed(relations):
        if isinstance(relation, Fusion):
            _unfuse(relation, extents, values)
            continue
        iterator = relation.whole
        value, covered = _unsplit(relation.parts, extents, values)
        values[iterator] = value
        extent = extents[iterator]
        overshoots = less(extent, covered)
        inherited = may_overshoot.get(relation.parts[0], 0)
        if overshoots or inherited:
            may_overshoot[iterator] = maximum(overshoots, inherited)
        if overshoots:
            lowered.guards.append(Guard(value, extent, lower=False, reduce=iterator.reduce, active=overshoots))
        if inherited:
            lowered.implied.append(Guard(value, extent, lower=False, reduce=iterator.reduce, active=inherited))


def _unsplit(
    parts: list[Iterator], extents: dict[Iterator, Value], values: dict[Iterator, Index]
) -> tuple[Index, Value]:
    """The value of the iterator that was split into these parts, and the product of their extents."""
    terms: dict[Term, Value] = {}
    constant: Value = 0
    stride: Value = 1
    for part in reversed(parts):
        for term, coefficient in values[part].terms.items():
            terms[term] = terms.get(term, 0) + coefficient * stride
        constant = constant + values[part].constant * stride
        stride = stride * extents[part]
    value = Index(terms, constant) if terms or constant else ZERO
    return value, stride


def _unfuse(fusion: Fusion, extents: dict[Iterator, Value], values: dict[Iterator, Index]) -> None:
    """Give values to the parts of a fused iterator that was split again. Those of any other are digits already."""
    parts = fusion.parts
    if fusion.whole not in values or not parts:
        return
    rest = values[fusion.whole]
    for n in range(len(parts) - 1, 0, -1):
        outermost = less(product([extents[part] for part in parts[:n]]), 2)
        rest, values[parts[n]] = rest.divmod(extents[parts[n]], guarded=outermost)
    values[parts[0]] = rest
