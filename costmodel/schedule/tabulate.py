"""Filling the tables from a lowered nest."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from costmodel.errors import CostModelError
from costmodel.graph.expr import Expr, Load, bytes_of, walk
from costmodel.graph.tensor import Tensor
from costmodel.hardware import Target
from costmodel.schedule import access, limits
from costmodel.schedule.counts import COUNTS, Counter
from costmodel.schedule.index import Digit, Index
from costmodel.schedule.layout import packable
from costmodel.schedule.lower import lower
from costmodel.schedule.nest import Block, Loop, Nest
from costmodel.schedule.program import assemble
from costmodel.schedule.rewrites import Running, stored_values
from costmodel.schedule.scalar import Value
from costmodel.schedule.state import State
from costmodel.schedule.steps import BOUND, THREADS
from costmodel.schedule.tables import FACTS, SCOPES, Tables

MAX_CELLS = 1 << 22
"""Loops times stores times buffers times dimensions."""


@dataclass(eq=False)
class _Store:
    """One row. `accesses` holds each buffer's distinct index lists, the written buffer first."""

    block: Block
    tensor: Tensor
    loops: list[Loop]
    counter: Counter
    accesses: dict[Tensor, list[list[Index]]]
    reads: set[Tensor]

    @property
    def init_loops(self) -> int:
        """How many loops the initial store shares with the update; -1 if there is none."""
        block = self.block
        if not block.op.reducer or block.cross_thread:
            return -1
        return sum(loop.real for loop in block.outer + block.loops[: block.first_reduction])


def tabulate(state: State, target: Target) -> Tables:
    """Lower a state to tables with no padding. With no knob open, they hold constants only."""
    nest = lower(state, as_featurised=True)
    statements = list(nest.stores())
    rows = {block: _stores_of(block) for block in dict.fromkeys(block for block, _ in statements)}
    stores = [store for group in rows.values() for store in group]
    depth = max(1, *(len(store.loops) for store in stores))
    buffers = max(len(store.accesses) for store in stores)
    dims = max(1, *(tensor.ndim for store in stores for tensor in store.accesses))
    count = len(stores)
    if depth * count * max(count, buffers * dims) > MAX_CELLS:
        raise CostModelError(f"This schedule needs over {MAX_CELLS:,} table cells. Split its graph into smaller tasks.")

    shapes = {
        "extent": (count, depth),
        "span": (count, buffers, dims, depth),
        "uses": (count, buffers, depth),
        "stride": (count, buffers, depth),
        "shape": (count, buffers, dims),
        "allocated": (count, buffers, dims),
        "counts": (count, len(COUNTS)),
        "facts": (count, len(FACTS)),
    }
    cells: dict[str, list[Value]] = {name: [] for name in shapes}
    scalar = {block: limits.scalarised(block, group[0].counter) for block, group in rows.items()}
    usage = {}
    for root in nest.roots:
        used = limits.kernel_usage(root, scalar) if target.gpu else (0,) * len(limits.Usage._fields)
        usage |= dict.fromkeys(limits.within(root), used)
    for store in stores:
        block = store.block
        pragmas = [loop.unroll for loop in block.outer + block.loops if loop.unroll is not None]
        cells["extent"] += [loop.extent for loop in store.loops] + [1] * (depth - len(store.loops))
        cells["counts"] += store.counter.counts
        cells["facts"] += [pragmas[-1] if pragmas else 0, scalar[block], *usage[block]]
        _buffer_cells(cells, nest, store, buffers, dims, depth)

    program = assemble(nest.tape, [value for values in cells.values() for value in values])
    fields, start = {}, 0
    for name, shape in shapes.items():
        array = program.registers[start : (start := start + math.prod(shape))].reshape(shape)
        fields[name] = (
            array if name in ("shape", "allocated", "counts", "facts") else array.transpose(-1, *range(len(shape) - 1))
        )
    order = [(store, initial) for block, initial in statements for store in rows[block]]
    return Tables(
        sizes=np.array(
            [len(nest.tape.knobs), len(program.constants), target.gpu, target.kind in ("cuda", "nvptx")], np.int32
        ),
        constants=program.constants,
        wrapped=program.wrapped,
        program=program.levels,
        cache_line=np.array(max(target.limits.cache_line_bytes, 1), np.float32),
        allowance=np.array(limits.allowance(target), np.float32),
        **fields,
        **_static(state, nest, target, stores, depth, buffers),
        **_precedence(stores, order, depth, buffers),
    )


@lru_cache(maxsize=4096)
def _loads(value: Expr) -> list[Load]:
    return [node for node in walk(value) if isinstance(node, Load)]


def _stores_of(block: Block) -> list[_Store]:
    loops = [loop for loop in block.outer + block.loops if loop.real]
    target = [block.values[axis] for axis in block.op.axis]
    outputs, stores = block.stage.op.outputs, []
    for tensor, value in zip(outputs, stored_values(block.op)):
        accesses, reads = {tensor: [target]}, set()
        for load in _loads(value):
            if isinstance(load, Running):
                source, indices = outputs[load.tensor.index], target
            else:
                source = load.tensor
                indices = [
                    block.index(arg) or _anywhere(block, arg, size) for arg, size in zip(load.args, source.shape)
                ]
            reads.add(source)
            if indices not in accesses.setdefault(source, []):
                accesses[source].append(indices)
        stores.append(_Store(block, tensor, loops, Counter(block, value), accesses, reads))
    return stores


def _anywhere(block: Block, node: Expr, size: int) -> Index:
    """A stand-in for an index that is not quasi-affine: each loop that it depends on may reach the whole dimension."""
    inner = [block.values[axis] for axis in walk(node) if axis in block.values]  # type: ignore[index]
    loops = dict.fromkeys(loop for index in inner for loop in index.loops())
    return Index({Digit(loop, loop.extent, 1, 1, 0): size - 1 or 1 for loop in loops}).divmod(size)[1]


def _buffer_cells(
    cells: dict[str, list[Value]], nest: Nest, store: _Store, buffers: int, dims: int, depth: int
) -> None:
    ones: list[Value] = [1] * depth
    for tensor, accesses in store.accesses.items():
        producer = nest.blocks.get(tensor.op)
        shape: list[Value] = producer.stage.shape if producer else list(tensor.shape)
        spare = dims - len(shape)
        cells["shape"] += shape + [0] * spare
        cells["allocated"] += ([span.size for span in producer.region] if producer else shape) + [1] * spare
        for indices in zip(*accesses):
            cells["span"] += access.spans(list(dict.fromkeys(indices)), depth)
        cells["span"] += ones * spare
        flags: list[Value] = [0] * depth
        strides: list[Value] = [0] * depth
        for loop, (flag, stride) in access.strides(accesses, shape).items():
            flags[loop.depth], strides[loop.depth] = flag, stride
        cells["uses"] += flags
        cells["stride"] += strides
    spare = buffers - len(store.accesses)
    for name, fill, each in (
        ("shape", 0, dims),
        ("allocated", 1, dims),
        ("span", 1, dims * depth),
        ("uses", 0, depth),
        ("stride", 0, depth),
    ):
        cells[name] += [fill] * (spare * each)


def _static(
    state: State, nest: Nest, target: Target, stores: list[_Store], depth: int, buffers: int
) -> dict[str, np.ndarray]:
    packed = packable(nest) if target.layout_rewrite else {}
    loop_rows, store_rows, buffer_rows = [], [], []
    for store in stores:
        block, loops = store.block, store.loops
        loop_rows.append([(loop.kind, loop.reduce) for loop in loops] + [(0, False)] * (depth - len(loops)))
        # Of a cross-thread reduction, TVM's extractor sees only the store of the combined result.
        hidden = (
            sum(loop.real and loop.reduce and loop.kind not in THREADS for loop in block.loops) * block.cross_thread
        )
        visible = 1 if block.cross_thread else len(store.accesses)
        outer, temporary = sum(loop.real for loop in block.outer), store.tensor not in state.graph.outputs
        store_rows.append(
            (1, outer, store.init_loops, len(loops) - hidden, visible, store.tensor.index == 0, temporary)
        )
        row = []
        for tensor, accesses in store.accesses.items():
            scope = nest.blocks[tensor.op].scope if tensor.op in nest.blocks else "global"
            level = SCOPES.index(scope) if scope in SCOPES else SCOPES.index("local")
            row.append(
                (
                    bytes_of(tensor.dtype),
                    tensor in store.reads,
                    level,
                    len(accesses),
                    (tensor in packed) * target.layout_rewrite,
                )
            )
        buffer_rows.append(row + [(0, False, 0, 0, 0)] * (buffers - len(row)))
    return {
        "loop": np.array(loop_rows, np.int32).transpose(1, 0, 2),
        "store": np.array(store_rows, np.int32),
        "buffer": np.array(buffer_rows, np.int32),
    }


def _precedence(
    stores: list[_Store], order: list[tuple[_Store, bool]], depth: int, buffers: int
) -> dict[str, np.ndarray]:
    """TVM gathers touched regions loop by loop as it walks the program, so a store sees those of earlier ones.

    It files them under each loop's address. Bound loops are temporaries there, so the n-th bound loop around any store
    reuses the address, and inherits the history, of the n-th around every earlier one, even in another kernel.
    """
    row = {store: n for n, store in enumerate(stores)}
    levels: dict[_Store, dict[Loop | int, int]] = {}
    for store in stores:
        ordinal = itertools.count()
        levels[store] = {next(ordinal) if loop.kind in BOUND else loop: n for n, loop in enumerate(store.loops)}
    before = np.zeros((len(stores), len(stores), 2, depth), np.int32)
    partners: dict[tuple[int, int], dict[tuple[int, int], None]] = {}
    for position, (store, initial) in enumerate(order):
        if initial:
            continue
        n, slots = row[store], {tensor: slot for slot, tensor in enumerate(store.accesses)}
        for other, other_initial in order[: position + 1]:
            theirs, end = levels[other], other.init_loops if other_initial else depth
            shared = [level + 1 if (level := theirs.get(loop, end)) < end else 0 for loop in levels[store]]
            if not any(shared):
                continue
            before[n, row[other], int(other_initial), : len(shared)] = shared
            if other_initial or other is not store:
                for slot, tensor in enumerate(
                    [other.tensor] if other_initial or other.block.cross_thread else other.accesses
                ):
                    if tensor in slots:
                        partners.setdefault((n, slots[tensor]), {})[row[other] + 1, slot] = None
    partner = np.zeros((len(stores), buffers, max([1, *map(len, partners.values())]), 2), np.int32)
    for place, found in partners.items():
        partner[place][: len(found)] = list(found)
    return {"before": before.transpose(3, 0, 1, 2), "partner": partner}
