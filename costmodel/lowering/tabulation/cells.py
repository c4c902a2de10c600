"""Fills the cells of the tables from a lowered nest."""

from collections.abc import Sequence

from costmodel.graph.graph import Graph
from costmodel.graph.ir.dtypes import bytes_of
from costmodel.hardware.target import Target
from costmodel.lowering.index import Index
from costmodel.lowering.layout import packable
from costmodel.lowering.loops import Loop
from costmodel.lowering.nest import LoweredStage, Nest
from costmodel.lowering.tabulation import access, limits, walks
from costmodel.lowering.tabulation.history import ProgramOrder, StoreHistory, history_of, statements_of
from costmodel.lowering.tabulation.rows import StoreRow, rows_of
from costmodel.lowering.tabulation.tables import SCOPES, Bucket, OptionalFields, layout_of
from costmodel.schedule.arith.scalar import Value, choose, less, product
from costmodel.schedule.steps import THREADS, Annotation
from costmodel.support.errors import CostModelError

MAX_CELLS = 1 << 22
"""The most cells that one field of the tables may have."""

_LARGEST_TOTAL = 1e38
"""A little under the largest float32."""


class TableCells:
    """The values of every field of `Tables`, in one flat list. It starts as all padding.

    An `offset` counts cells from the start of a field, whose axes lie in row-major order.
    """

    def __init__(self, bucket: Bucket) -> None:
        layout = layout_of(bucket)
        self.bucket = bucket
        self.starts = {name: place.start for name, place in layout.places.items()}
        self.values: list[Value] = layout.blank().tolist()

    def set(self, offset: int, **values: Value) -> None:
        """Set the cell at one offset in each of the named fields."""
        for name, value in values.items():
            self.values[self.starts[name] + offset] = value

    def set_line(self, name: str, offset: int, stride: int, values: Sequence[Value]) -> None:
        """Set cells of one field that lie `stride` apart."""
        start = self.starts[name] + offset
        self.values[start : start + stride * len(values) : stride] = values


def cells_of(graph: Graph, nest: Nest, order: ProgramOrder, target: Target, fields: OptionalFields) -> TableCells:
    """The cells of a nest, in the smallest bucket that holds them."""
    rows = [row for lowered in order for row in rows_of(lowered)]
    bucket = _bucket_of(rows)
    statements = statements_of(rows, order)
    history = history_of(statements)
    most_partners = max(map(len, history.partners.values()), default=1)
    cells = TableCells(bucket._replace(partners=most_partners))

    _fill_history(cells, history)
    for statement in reversed(statements):  # so that a store gets the place of its first statement
        cells.set(statement.store, place=statement.place)
    _fill_limits(cells, nest, rows, target)
    packed = packable(nest) if target.layout_rewrite else {}
    for store, row in enumerate(rows):
        _fill_store(cells, row, store)
        _fill_buffers(cells, nest, row, store, fields)
        cells.set(store, temporary=int(row.tensor not in graph.outputs))
        rewrites = [target.layout_rewrite if tensor in packed else 0 for tensor in row.accesses]
        cells.set_line("packed", store * bucket.buffers, 1, rewrites)
    cells.set(
        0,
        is_gpu=int(target.gpu),
        is_nvidia=int(target.kind in ("cuda", "nvptx")),
        cache_line=max(target.limits.cache_line_bytes, 1),
        **graph_totals(graph),
    )
    return cells


def graph_totals(graph: Graph) -> dict[str, int]:
    """The fields that the roofline is computed from. Unlike other cells they are never capped."""
    if max(graph.flops, graph.bytes) > _LARGEST_TOTAL:
        raise CostModelError(f"This graph has over {_LARGEST_TOTAL:g} operations or bytes. Use smaller shapes.")
    return {
        "flops": max(graph.flops, 0),
        "float64_flops": max(graph.float64_flops, 0),
        "compulsory_bytes": graph.bytes,
    }


def _bucket_of(rows: list[StoreRow]) -> Bucket:
    """The sizes that the rows need, with room for one partner."""
    loops = max(1, *(len(row.loops) for row in rows))
    stores = len(rows)
    buffers = max(len(row.accesses) for row in rows)
    dims = max(1, *(tensor.ndim for row in rows for tensor in row.accesses))
    if loops * stores * max(stores, buffers * dims) > MAX_CELLS:
        raise CostModelError(f"This schedule needs over {MAX_CELLS:,} table cells. Split its graph into smaller tasks.")
    return Bucket(loops, stores, buffers, dims, partners=1)


def _fill_history(cells: TableCells, history: StoreHistory) -> None:
    stores = cells.bucket.stores
    buffers = cells.bucket.buffers
    for (store, earlier), levels in history.shared_loops.items():
        name = "after_initial" if earlier.initial else "after_update"
        cells.set_line(name, store * stores + earlier.store, stores * stores, levels)
    for (store, slot), partners in history.partners.items():
        for number, (partner, place) in enumerate(partners.items()):
            offset = (number * stores + store) * buffers + slot
            cells.set(offset, partner_store=partner.store + 1, partner_slot=partner.slot, partner_place=place)


def _fill_limits(cells: TableCells, nest: Nest, rows: list[StoreRow], target: Target) -> None:
    first_outputs = [row for row in rows if row.tensor.index == 0]
    scalarised = {row.lowered: limits.is_scalarised(row.lowered, row.counter) for row in first_outputs}
    cells.set_line("scalarised", 0, 1, [scalarised[row.lowered] for row in rows])
    cells.set_line("allowance", 0, 1, limits.allowance(target))
    if not target.gpu:
        return
    usage: dict[LoweredStage, limits.Usage[Value]] = {}
    for root in nest.roots:
        usage |= dict.fromkeys(limits.stages_within(root), limits.kernel_usage(root, scalarised))
    for store, row in enumerate(rows):
        cells.set_line("usage", store, cells.bucket.stores, usage[row.lowered])


def _fill_store(cells: TableCells, row: StoreRow, store: int) -> None:
    lowered = row.lowered
    stores = cells.bucket.stores
    cells.set_line("extent", store, stores, [loop.extent for loop in row.loops])
    cells.set_line("kind", store, stores, [loop.annotation for loop in row.loops])
    cells.set_line("reduces", store, stores, [int(loop.reduce) for loop in row.loops])
    cells.set_line("counts", store, stores, row.counter.counts)

    visible_loops = len(row.loops)
    visible_buffers = len(row.accesses)
    if lowered.cross_thread:  # TVM sees only the store of the result
        visible_loops -= sum(loop.real and loop.reduce and loop.kind not in THREADS for loop in lowered.loops)
        visible_buffers = 1
    cells.set(
        store,
        is_store=1,
        auto_unroll=_unroll_depth(lowered),
        first_output=int(row.tensor.index == 0),
        float64=int(lowered.op.uses_float64),
        outer_loops=sum(loop.real for loop in lowered.outer),
        init_loops=row.init_loops,
        visible_loops=visible_loops,
        visible_buffers=visible_buffers,
        points=product(lowered.stage.domain.values()),
    )


def _unroll_depth(lowered: LoweredStage) -> Value:
    """The depth of the innermost unroll pragma around a store, or 0. A negative depth stands for no pragma."""
    depth: Value = 0
    for loop in lowered.outer + lowered.loops:
        if loop.unroll is not None:
            depth = choose(less(loop.unroll, 0), depth, loop.unroll)
    return depth


def _fill_buffers(cells: TableCells, nest: Nest, row: StoreRow, store: int, fields: OptionalFields) -> None:
    per_line = cells.bucket.stores * cells.bucket.buffers
    innermost = {loop.kind: loop for loop in row.loops}
    threads = next((innermost[binding] for binding in THREADS if binding in innermost), None)
    for offset, (tensor, accesses) in enumerate(row.accesses.items(), store * cells.bucket.buffers):
        producer = nest.stages.get(tensor.op)
        if producer:
            shape = producer.stage.shape
            allocated = [span.size for span in producer.region]
            scope = producer.scope if producer.scope in SCOPES else "local"
        else:
            shape = allocated = list(tensor.shape)
            scope = "global"
        cells.set(offset, element_bytes=bytes_of(tensor.dtype), loads=row.reads[tensor], scope=SCOPES.index(scope))
        cells.set_line("shape", offset, per_line, shape)
        cells.set_line("allocated", offset, per_line, allocated)
        _fill_spans(cells, offset, accesses)
        if OptionalFields.TVM_STRIDES in fields:
            _fill_tvm_strides(cells, offset, accesses, shape)
        if OptionalFields.WALKS in fields:
            _fill_walks(cells, offset, accesses[0], allocated)
            if threads:
                _fill_warp(cells, offset, accesses[0], allocated, threads, innermost.get(Annotation.VECTORIZE))
            if tensor is row.tensor:
                cells.set(store, period=_parallel_period(row.lowered.loops, accesses[0], allocated))


def _fill_spans(cells: TableCells, offset: int, accesses: list[list[Index]]) -> None:
    loops = cells.bucket.loops
    per_line = cells.bucket.stores * cells.bucket.buffers
    for dim, indices in enumerate(zip(*accesses)):
        spans = access.spans(list(dict.fromkeys(indices)), loops)
        cells.set_line("span", dim * loops * per_line + offset, per_line, spans)


def _fill_tvm_strides(cells: TableCells, offset: int, accesses: list[list[Index]], shape: list[Value]) -> None:
    per_line = cells.bucket.stores * cells.bucket.buffers
    for depth, (used, stride) in access.strides(accesses, shape).items():
        cells.set(depth * per_line + offset, uses=used, stride=stride)


def _fill_walks(cells: TableCells, offset: int, indices: list[Index], allocated: list[Value]) -> None:
    per_line = cells.bucket.stores * cells.bucket.buffers
    for loop, walk in walks.loop_walks(indices, allocated).items():
        cells.set(loop.depth * per_line + offset, reach=walk.reach, step=walk.step)


def _parallel_period(loops: list[Loop], indices: list[Index], allocated: list[Value]) -> Value:
    """The period of the innermost parallel loop that has more than one iteration, or else the whole buffer."""
    period = product(allocated)
    for loop in loops:
        is_shared = loop.is_kind(Annotation.PARALLEL) * less(1, loop.extent)
        if is_shared:
            period = choose(is_shared, walks.outermost_period(indices, allocated, loop), period)
    return period


def _fill_warp(
    cells: TableCells, offset: int, indices: list[Index], allocated: list[Value], threads: Loop, vector: Loop | None
) -> None:
    """Fill in how the first warp of `threads` accesses one buffer."""
    per_line = cells.bucket.stores * cells.bucket.buffers
    cells.set_line("warp", offset, per_line, [walks.warp_span(index, threads, vector) for index in indices])
    for dim, digit in enumerate(walks.thread_digits(indices, allocated, threads)):
        cells.set(dim * per_line + offset, lane_below=digit.below, lane_extent=digit.extent, lane_step=digit.step)
    cells.set(offset, lanes=walks.warp_elements(indices, threads))
