"""How much a GPU kernel uses of each resource that TVM checks."""

from collections.abc import Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from costmodel.graph.ir.dtypes import bytes_of
from costmodel.hardware.target import Target
from costmodel.lowering.nest import LoweredStage, Nest
from costmodel.lowering.tabulation.access import loops_used
from costmodel.lowering.tabulation.counts import Condition, OperationCounter
from costmodel.schedule.arith.scalar import Value, less, maximum, minimum, product
from costmodel.schedule.rewrites import stored_values
from costmodel.schedule.steps import THREADS, Annotation

_UNROLLED_VIRTUAL_THREADS = 15
"""TVM unrolls an innermost loop of up to this many virtual threads, and then does not check it."""

A = TypeVar("A")


class Usage(NamedTuple, Generic[A]):
    """What a GPU kernel uses, or may use, of each limit.

    `thread_mismatch` is 1 plus the most by which two bindings of one `threadIdx` differ.
    """

    threads: A
    shared_bytes: A
    local_bytes: A
    vector_bytes: A
    virtual_threads: A
    thread_mismatch: A


class KernelDemand(NamedTuple):
    """What one kernel uses of one limit."""

    kernel: str
    limit: str
    used: Value
    allowed: int


def allowance(target: Target) -> Usage[int]:
    """The most that a kernel may use."""
    limits = target.limits
    return Usage(
        threads=limits.threads,
        shared_bytes=limits.shared_bytes,
        local_bytes=limits.local_bytes,
        vector_bytes=limits.vector_bytes,
        virtual_threads=max(limits.virtual_threads, _UNROLLED_VIRTUAL_THREADS),
        thread_mismatch=1,
    )


def stages_within(root: LoweredStage) -> Iterator[LoweredStage]:
    """A stage, and all the stages that are computed inside it."""
    yield root
    for attached in root.computed_at(*root.loops):
        yield from stages_within(attached)


def is_scalarised(lowered: LoweredStage, counter: OperationCounter) -> Value:
    """The flag that a guard or a branch depends on a vector lane, so that TVM leaves the vector loop scalar."""
    guards = [Condition(guard.active, guard.index) for guard in lowered.guards + lowered.implied]
    scalarised: Value = 0
    for loop in lowered.outer + lowered.loops:
        is_vector = loop.is_kind(Annotation.VECTORIZE)
        if is_vector and loop.real:
            for active, index in guards + counter.conditions:
                tests_lane = is_vector * less(0, loops_used(index).get(loop.depth, 0))
                scalarised = maximum(scalarised, active * tests_lane)
    return scalarised


def kernel_usage(root: LoweredStage, scalarised: Mapping[LoweredStage, Value]) -> Usage[Value]:
    """What the kernel of a root stage uses of each limit. `scalarised` holds `is_scalarised` for every stage."""
    fewest_threads: dict[Annotation, Value] = {}
    most_threads: dict[Annotation, Value] = {}
    memory: dict[str, Value] = {"shared": 0, "local": 0}
    vector_bytes: Value = 0
    virtual_threads: Value = 1
    for lowered in stages_within(root):
        if lowered.scope in memory:
            memory[lowered.scope] += _allocated_bytes(lowered)
        for loop in lowered.loops:
            if loop.kind in THREADS:
                fewest_threads[loop.kind] = minimum(fewest_threads.get(loop.kind, loop.extent), loop.extent)
                most_threads[loop.kind] = maximum(most_threads.get(loop.kind, loop.extent), loop.extent)
            elif loop.kind == Annotation.VTHREAD:
                virtual_threads = maximum(virtual_threads, loop.extent)
            elif loop.kind == Annotation.VECTORIZE:
                width = loop.extent * lowered.op.widest_element
                vector_bytes = maximum(vector_bytes, width * (1 - scalarised[lowered]))
    mismatch = sum((most_threads[binding] - fewest_threads[binding] for binding in most_threads), 1)
    threads = product(most_threads.values())
    return Usage(threads, memory["shared"], memory["local"], vector_bytes, virtual_threads, mismatch)


def _allocated_bytes(lowered: LoweredStage) -> Value:
    """The size of a stage's buffers. Each virtual thread has its own copy of a local one."""
    factors = [span.size for span in lowered.region]
    if lowered.scope == "local":
        factors += [loop.extent for loop in lowered.outer if loop.kind == Annotation.VTHREAD]
    return product(factors) * sum(map(bytes_of, lowered.op.dtypes))


def demands(nest: Nest, target: Target) -> list[KernelDemand]:
    """What each GPU kernel of a nest uses of each limit."""
    scalarised = {}
    for lowered in nest.stages.values():
        counter = OperationCounter(lowered, stored_values(lowered.op)[0])
        scalarised[lowered] = is_scalarised(lowered, counter)
    return [
        KernelDemand(root.stage.name, name.replace("_", " "), used, allowed)
        for root in nest.roots
        for name, used, allowed in zip(Usage._fields, kernel_usage(root, scalarised), allowance(target))
    ]


def exceeded(nest: Nest, target: Target) -> list[str]:
    """A description of each limit that a schedule breaks. A CPU has no limits."""
    if not target.gpu:
        return []
    return [
        f"{demand.kernel}: {demand.limit} {demand.used}, over the limit of {demand.allowed}"
        for demand in demands(nest, target)
        if less(demand.allowed, demand.used)
    ]
