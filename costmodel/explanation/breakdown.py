"""Where a schedule's predicted time goes: by store, by cause and by kind of work, and its place under the roofline."""

import math
from collections import Counter
from functools import partial
from typing import Any

import jax
import numpy as np

from costmodel.features import extract
from costmodel.features.analytic.columns import PER
from costmodel.features.core.batching import in_chunks, machine_of
from costmodel.features.core.compiling import jitted
from costmodel.features.sets import Features
from costmodel.graph.ir.dtypes import bytes_of
from costmodel.hardware.description import Hardware
from costmodel.lowering.lower import lower
from costmodel.lowering.tabulation.tabulate import tables_of
from costmodel.model.analytic import CAUSES, CYCLES
from costmodel.model.design import Architecture, Design
from costmodel.model.model import Model
from costmodel.schedule.sketch import Schedule


def unfitted() -> Model:
    """The analytic model with its textbook constants."""
    design = Design(Features(sets=("analytic",)), Architecture(pooling="analytic", depth=0, members=1))
    return Model(design, {name: array[None] for name, array in design.fresh(0).items()})


def constants(model: Model) -> np.ndarray | None:
    """How far fitting has moved each member's constants `[member, constant]`; None without an analytic part."""
    found = model.weights.get("analytic.adjustment")
    return None if found is None else np.asarray(found)


def knows(model: Model, kind: str) -> bool:
    """Whether a model can score this kind of machine's sketches: it reads sketches, and was not trained on the other
    kind only.
    """
    if model.features.needs_tvm:
        return False
    if (moved := constants(model)) is not None and moved.any():
        return bool(moved[:, [name.startswith(kind) for name in CYCLES]].any())
    return model.hardware is None or model.hardware.kind == kind


def breakdown(model: Model, schedule: Schedule, hardware: Hardware) -> dict[str, Any]:
    """Times in milliseconds, which add up to the model's prediction whichever way they are grouped.

    An ensemble's total is the geometric mean of its members', as its score is; the shares are their mean shares.
    """
    machine = machine_of(hardware, schedule.sketch.target)
    values, mask, _ = in_chunks(
        partial(jitted(extract.rows, 0, (0,)), model.features, machine),
        tables_of(schedule.sketch),
        np.array([schedule.knobs], np.float32),
    )
    rows = values[0][mask[0]]
    members = (
        1e3 * np.asarray(jitted(_seconds, 0, (0,))(model.design, model.weights, values[0]), np.float64)[:, mask[0]]
    )
    totals = np.maximum(members.sum((1, 2), keepdims=True), 1e-12)
    times = (members / totals).mean(0) * np.exp(np.log(totals).mean())
    causes = [cause for cause in CAUSES if (cause, hardware.kind) != ("l3", "gpu")]

    def by_cause(work: np.ndarray) -> dict[str, float]:
        return {cause: float(work[[own == cause for _, own in CYCLES.values()]].sum()) for cause in causes}

    by_work = [
        {"work": name.partition(".")[2], "cause": CYCLES[name][1], "ms": ms}
        for name, ms in zip(CYCLES, times.sum(0).tolist())
        if ms > 0
    ]
    memory, trips = (
        np.exp2(rows[:, model.features.names.index(f"analytic.{name}")].astype(np.float64)) - 1
        for name in (f"{hardware.kind}.memory", "turns")
    )
    moved = (memory * trips / PER**2).sum() * hardware.memory_gb_per_s / hardware.clock_ghz  # from cycles
    return {
        "predicted_ms": float(times.sum()),
        "by_cause": by_cause(times.sum(0)),
        "by_store": [
            {"store": name, "ms": float(work.sum()), "by_cause": by_cause(work)}
            for name, work in zip(_store_names(schedule), times, strict=True)
        ],
        "by_work": sorted(by_work, key=lambda row: -row["ms"]),
        "roofline": _roofline(schedule, hardware, float(moved), float(times.sum())),
    }


def _seconds(design: Design, weights: dict[str, Any], rows: Any) -> Any:
    """The predicted seconds, as `[member, store, kind of work]`."""
    return jax.vmap(lambda own: jax.vmap(design.member(own).seconds)(rows))(weights)


def _store_names(schedule: Schedule) -> list[str]:
    """The stores' names, in the order of the feature rows. A name that repeats is numbered."""
    blocks = dict.fromkeys(block for block, _ in lower(schedule.state, as_featurised=True).stores())
    names, seen = [], Counter[str]()
    for tensor in (tensor for block in blocks for tensor in block.stage.op.outputs):
        seen[tensor.name] += 1
        names.append(tensor.name + f" #{seen[tensor.name]}" * (seen[tensor.name] > 1))
    return names


def _roofline(schedule: Schedule, hardware: Hardware, moved: float, ms: float) -> dict[str, Any]:
    """Bytes are the model's traffic to memory, and at least those of each input and output."""
    graph = schedule.sketch.graph
    least = sum(math.prod(tensor.shape) * bytes_of(tensor.dtype) for tensor in (*graph.inputs, *graph.outputs))
    peak, intensity = hardware.cores * hardware.clock_ghz * hardware.flops_per_cycle, graph.flops / max(moved, least)
    return {
        "flops": graph.flops,
        "bytes": float(max(moved, least)),
        "flops_per_byte": intensity,
        "gflops": graph.flops / max(ms, 1e-12) / 1e6,
        "roof_gflops": min(peak, intensity * hardware.memory_gb_per_s),
        "bound": "compute" if peak <= intensity * hardware.memory_gb_per_s else "memory",
        "peak_gflops": peak,
        "memory_gb_per_s": hardware.memory_gb_per_s,
    }


def differences(winner: dict[str, Any], loser: dict[str, Any]) -> dict[str, Any]:
    """The milliseconds that the winner saves, by cause and by kind of work, most first."""
    saved: dict[tuple[str, str], float] = {}
    for sign, each in ((1, loser), (-1, winner)):
        for row in each["by_work"]:
            saved[row["work"], row["cause"]] = saved.get((row["work"], row["cause"]), 0.0) + sign * row["ms"]
    return {
        "saved_by_cause": {cause: loser["by_cause"][cause] - ms for cause, ms in winner["by_cause"].items()},
        "saved_by_work": [
            {"work": work, "cause": cause, "ms": ms}
            for (work, cause), ms in sorted(saved.items(), key=lambda item: -item[1])
            if ms
        ],
    }
