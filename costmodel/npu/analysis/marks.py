"""Statement classes, and the marks that they leave on axes and tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from costmodel.npu.analysis.axes import TileAxis
from costmodel.npu.kernels.kernel import Access, BandKernel, Key, Statement, Symbolic


@dataclass
class TensorMarks:
    """Tensors by what statements do with them. `cast_bytes` is the smallest element on either side of a cast."""

    targets: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    transformed: set[str] = field(default_factory=set)
    elementwise: set[str] = field(default_factory=set)
    broadcast: set[str] = field(default_factory=set)
    cast_bytes: dict[str, int] = field(default_factory=dict)
    expansion: dict[str, int] = field(default_factory=dict)


def classify(statement: Statement, kernel: BandKernel) -> set[str]:
    """Some of reduce, broadcast, transpose, elementwise, transform and dma."""
    if statement.operands or statement.select:
        return set()
    classes = {name for read in statement.reads if (name := _compare(statement.write, read))}
    if any(kernel.tensors[access.tensor].external for access in statement.accesses):
        classes.add("dma")
    return classes


def _compare(write: Access, read: Access) -> str | None:
    if len(write.variables) < len(read.variables):
        return "reduce" if write.tensor != read.tensor and write.indexed < read.indexed else None
    if len(write.variables) > len(read.variables):
        return "broadcast"
    pairs = zip(reversed(write.indices), reversed(read.indices))
    if any(len(a.variables) == len(b.variables) and a.variables != b.variables for a, b in pairs):
        return "transpose"
    return "elementwise" if write.indexed == read.indexed else "transform"


def place_marks(kernel: BandKernel, axes: Mapping[Key, TileAxis]) -> TensorMarks:
    """Mark the axes, and return the marks of the tensors."""
    tensors = TensorMarks()
    for statement in kernel.statements:
        classes = classify(statement, kernel)
        own = {variable: axes[loop.key] for variable, loop in statement.loops.items()}
        if "reduce" in classes:
            _mark_reduction(statement, own, tensors)
        for name, marked in (("elementwise", tensors.elementwise), ("broadcast", tensors.broadcast)):
            if name in classes:
                marked.update(access.tensor for access in statement.accesses)
        _mark_alignment(statement, classes, own, tensors)
        _mark_casts(statement, kernel, own, tensors)
        _mark_indices(statement, own)
    for axis in axes.values():
        _mark_ranges(axis)
    return tensors


def _mark_reduction(statement: Statement, own: Mapping[str, TileAxis], tensors: TensorMarks) -> None:
    write = statement.write
    tensors.targets.add(write.tensor)
    tensors.sources.update(read.tensor for read in statement.reads if read.tensor != write.tensor)
    for variable in {name for read in statement.reads for name in read.variables} - set(write.variables):
        own[variable].mark("REDUCE_AXIS")
    if lone := [index.variables[0] for index in write.indices if len(index.variables) == 1]:
        own[lone[-1]].mark("REDUCE_DST_LAST")


def _mark_alignment(statement: Statement, classes: set[str], own: Mapping[str, TileAxis], tensors: TensorMarks) -> None:
    write = statement.write
    if "transpose" in classes:
        if write.last:
            own[write.last].mark("ALIGN_TRANSPOSE", write.tensor)
        else:
            tensors.transformed.add(write.tensor)
    elif "dma" in classes:
        for access in (write, *(read for read in statement.reads if read.indexed > write.indexed)):
            if access.last:
                own[access.last].mark("ALIGN_DMA", access.tensor)
    constant = write.indices[-1].constant if write.indices else None
    if "dma" in classes and constant is not None and constant < 32:
        tensors.transformed.add(write.tensor)


def _mark_casts(statement: Statement, kernel: BandKernel, own: Mapping[str, TileAxis], tensors: TensorMarks) -> None:
    sizes = {access.tensor: kernel.tensors[access.tensor].bytes for access in statement.accesses}
    written = statement.write.tensor
    sides = {name: size for name, size in sizes.items() if name == written or size != sizes[written]}
    if len(sides) > 1:
        for variable in statement.write.variables:
            own[variable].mark("CAST", *sides.values())
        for name, size in sides.items():
            tensors.cast_bytes[name] = min(tensors.cast_bytes.get(name, size), *sides.values())


def _mark_indices(statement: Statement, own: Mapping[str, TileAxis]) -> None:
    write, reads = statement.write, statement.reads
    for index in (index for access in statement.accesses for index in access.indices if index.moduli):
        for variable in index.variables:
            own[variable].mark("MOD", *index.moduli)
    if len(reads) == 1 and len(write.indices) == len(reads[0].indices) == 1:
        for variable in set(write.variables) & set(reads[0].variables):
            own[variable].mark("VECTORIZED")
    if len(reads) == 1 and statement.lookup and write.last:
        own[write.last].mark("TOT")
    for variable in statement.pass_down:
        own[variable].mark("PASS_DOWN")


def _mark_ranges(axis: TileAxis) -> None:
    starts, length = [piece.start for piece in axis.ranges], axis.ranges[0].length
    if len(starts) > 1 and isinstance(length, int) and all(piece.length == length for piece in axis.ranges):
        for name, step in (("SHIFT", length - 1), ("MODSHIFT", length)):
            if starts == [n * step for n in range(len(starts))]:
                axis.mark(name, len(starts) - 1)
    shifted = [piece.start for piece in axis.ranges if piece.start and isinstance(piece.length, Symbolic)]
    if len(shifted) > 1 and math.gcd(*shifted) > 1:
        axis.mark("DYNAMIC_BOUND", math.gcd(*shifted))
