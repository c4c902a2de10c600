"""The analysis and its tilings as plain data, for JSON and for tables."""

from dataclasses import asdict
from typing import Any

from costmodel.npu.analysis.analysis import KernelAnalysis
from costmodel.npu.analysis.axes import TileAxis
from costmodel.npu.analysis.buffers import Step
from costmodel.npu.analysis.marks import classify
from costmodel.npu.analysis.priority import tiling_order
from costmodel.npu.chip import SCOPES
from costmodel.npu.kernels.blocking import unblocked_axes
from costmodel.npu.kernels.kernel import Size
from costmodel.npu.verdict import Tiling


def _size(size: Size | None) -> int | str | None:
    return size if size is None or isinstance(size, int) else str(size)


def describe_analysis(analysis: KernelAnalysis) -> dict[str, Any]:
    kernel, chip, table = analysis.kernel, analysis.chip, analysis.timetable
    return {
        "kernel": kernel.name,
        "kind": kernel.kind,
        "dynamic": kernel.dynamic,
        "nothing_to_tile": not analysis.axes,
        "chip": {
            "name": chip.hardware.name,
            "cores": chip.cores,
            "ratio": chip.ratio,
            "budgets": {scope: chip.budget(scope) for scope in SCOPES[1:]},
        },
        "axes": [_axis(axis) for axis in analysis.axes.values()],
        "tiling_order": [axis.key for band in analysis.bands.values() for axis in tiling_order(band)],
        "statements": [
            {"name": s.name, "band": s.band, "cube": bool(s.operands), "classes": sorted(classify(s, kernel))}
            for s in kernel.statements
        ],
        "buffers": [asdict(buffer) | {"full_bytes": analysis.full_size(buffer.tensor)} for buffer in table.buffers],
        "timetable": [_step(number, step) for number, step in enumerate(table.steps)],
    }


def _axis(axis: TileAxis) -> dict[str, Any]:
    levels = {
        f"level{n}": {
            "min": _size(level.min),
            "max": _size(level.max),
            "mod": level.mod,
            "candidates": list(level.candidates),
            "fixed": _size(level.fixed),
            "variable": axis.variable(n),
        }
        for n, level in ((1, axis.levels[1]), (0, axis.levels[0]))
    }
    return {
        "band": axis.band,
        "position": axis.position,
        "name": axis.name,
        "start": axis.start,
        "extent": _size(axis.extent),
        "limit": axis.limit,
        "ranges": [[piece.start, _size(piece.end)] for piece in axis.ranges],
        "coincident": axis.coincident,
        "inner": bool(axis.inner),
        "role": axis.role,
        "bytes": axis.bytes,
        "marks": {name: sorted(values) for name, values in sorted(axis.marks.items())},
        **levels,
        "forbid_isolate": bool(axis.forbid_isolate),
        "priority": axis.priority,
        "rules": [asdict(rule) for rule in axis.rules],
    }


def _step(number: int, step: Step) -> dict[str, Any]:
    return {
        "step": number,
        "statement": step.statement.name,
        "action": "copy" if step.access else "compute",
        "writes": step.writes.name,
        "reads": [buffer.name for buffer in step.reads],
    }


def describe_tiling(tiling: Tiling) -> dict[str, Any]:
    return {
        "tiles": [
            {
                "band": key[0],
                "position": key[1],
                "level1": outer,
                "level0": inner,
                "cores": asdict(tiling.cores[key]) if key in tiling.cores else None,
                "adjusted": tiling.adjusted.get(key),
            }
            for key, (outer, inner) in tiling.tiles.items()
        ],
        "allowed": tiling.allowed,
        "fits": tiling.fits,
        "refusals": list(tiling.refusals),
        "memory": [asdict(use) for use in tiling.memory],
        "cost": tiling.cost,
        "cores_used": list(tiling.cores_used),
    }


def notes_on(analysis: KernelAnalysis) -> list[str]:
    """What the reader of the results should know about their reach."""
    kernel, notes = analysis.kernel, []
    if not analysis.axes:
        return ["There is nothing to tile: the kernel has no loops."]
    if all(axis.inner for axis in analysis.axes.values()):
        notes.append("Every axis is inner, so none can be cut.")
    if not kernel.statements:
        notes.append("Without the accesses, memory is unknown and no tiling is recommended. Give an accesses file.")
    symbolic = dict.fromkeys(b.tensor for b in analysis.timetable.buffers if analysis.full_size(b.tensor) is None)
    if symbolic:
        notes.append(f"The memory figures leave out these tensors, whose shapes are symbolic: {', '.join(symbolic)}.")
    if plain := unblocked_axes(kernel):
        names, size = ", ".join(analysis.axes[key].name for key in plain), analysis.chip.hardware.cube_size
        notes.append(
            f"The cube's rules presume a layout in blocks of {size}, which {names} lack. "
            "To tile the blocked layout, add --blocked (in Python, blocked=True)."
        )
    return notes
