"""Where a schedule's predicted time goes: by store, by cause and by kind of work, and its place under the roofline."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from costmodel.features import extract
from costmodel.features.core.batching import in_chunks, machine_of
from costmodel.features.core.compiling import jitted
from costmodel.hardware.description import Hardware
from costmodel.lowering.lower import lower
from costmodel.lowering.tabulation.tabulate import tables_of
from costmodel.model.analytic import CAUSES, cause_of, work_names
from costmodel.model.design import Design
from costmodel.model.model import Model
from costmodel.schedule.sketch import Schedule


class Demand(NamedTuple):
    """A kernel's operations, the bytes of its inputs and outputs, and a core's peak rate for those operations."""

    flops: float
    bytes: float
    flops_per_cycle: float


def knows(model: Model, kind: str) -> bool:
    """Whether a model reads sketches, and was not trained only on the other kind of machine."""
    return not model.features.needs_tvm and kind in (model.provenance.listed("kinds") or [kind])


def breakdown(model: Model, schedule: Schedule, hardware: Hardware) -> dict[str, Any]:
    """The times of a loop nest's schedule, as `apportioned` gives them."""
    machine = machine_of(hardware, schedule.sketch.target)
    values, mask, _ = in_chunks(
        partial(jitted(extract.rows, 0, (0,)), model.features, machine),
        tables_of(schedule.sketch),
        np.array([schedule.knobs], np.float32),
    )
    graph = schedule.sketch.graph
    demand = Demand(graph.flops, graph.bytes, hardware.flops_per_cycle)
    return apportioned(model, values[0], mask[0], _store_names(schedule), hardware, demand)


def apportioned(
    model: Model, rows: Any, mask: Any, stores: list[str], hardware: Hardware, demand: Demand
) -> dict[str, Any]:
    """Times in milliseconds, which add up to the model's prediction whichever way they are grouped.

    An ensemble's total is the geometric mean of its members', as its score is; the shares are their mean shares. What
    a bound adds is shared out in the same proportions.
    """
    seconds, scores, cycles = jitted(_seconds, 0, (0,))(model.design, model.weights, rows, mask)
    members = np.asarray(seconds, np.float64)[:, mask]
    shares = (members / np.maximum(members.sum((1, 2), keepdims=True), 1e-30)).mean(0)
    predicted = {name: None if np.isnan(ms) else float(ms) for name, ms in model.times(np.mean(scores)).items()}
    kinds = work_names(model.features.names, gpu := hardware.kind == "gpu")
    times = shares[:, : len(kinds)] * predicted["predicted_ms"]
    causes = [cause for cause in CAUSES if (cause, hardware.kind) != ("l3", "gpu")]

    def by_cause(work: np.ndarray) -> dict[str, float]:
        return {cause: float(work[[cause_of(name) == cause for name in kinds]].sum()) for cause in causes}

    by_work = [
        {"work": name.partition(".")[2], "cause": cause_of(name), "ms": ms}
        for name, ms in zip(kinds, times.sum(0).tolist())
        if ms > 0
    ]
    memory = next(name for name in ("triton.memory", "gpu.memory" if gpu else "cpu.memory") if name in kinds)
    moved = float(cycles[kinds.index(memory)]) * 1e9 * hardware.memory_gb_per_s
    return predicted | {
        "by_cause": by_cause(times.sum(0)),
        "by_store": [
            {"store": name, "ms": float(work.sum()), "by_cause": by_cause(work)}
            for name, work in zip(stores, times, strict=True)
        ],
        "by_work": sorted(by_work, key=lambda row: -row["ms"]),
        "roofline": _roofline(demand, hardware, moved, float(times.sum())),
    }


def _seconds(design: Design, weights: dict[str, Any], rows: Any, mask: Any) -> Any:
    """The seconds `[member, store, kind of work]`, the members' scores, and the seconds of each kind of work were each
    unit to take a cycle."""
    seconds = jax.vmap(lambda own: jax.vmap(design.member(own).seconds)(rows))(weights)
    analytic = design.member(jax.tree.map(lambda array: array[0], weights)).analytic
    cycles = jnp.where(mask[:, None], jax.vmap(analytic.at_one_cycle)(rows), 0.0).sum(0)
    return seconds, design.scores(weights, rows[None], mask[None]), cycles


def _store_names(schedule: Schedule) -> list[str]:
    """The stores' names, in the order of the feature rows. A name that repeats is numbered."""
    blocks = dict.fromkeys(block for block, _ in lower(schedule.state, as_featurised=True).stores())
    names, seen = [], Counter[str]()
    for tensor in (tensor for block in blocks for tensor in block.stage.op.outputs):
        seen[tensor.name] += 1
        names.append(tensor.name + f" #{seen[tensor.name]}" * (seen[tensor.name] > 1))
    return names


def _roofline(demand: Demand, hardware: Hardware, moved: float, ms: float) -> dict[str, Any]:
    """Bytes are the model's traffic to memory, and at least those of each input and output."""
    flops, least, rate = demand
    peak, intensity = hardware.cores * hardware.clock_ghz * rate, flops / max(moved, least)
    return {
        "flops": flops,
        "bytes": float(max(moved, least)),
        "flops_per_byte": intensity,
        "gflops": flops / max(ms, 1e-12) / 1e6,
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
