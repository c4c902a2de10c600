"""Where a schedule's predicted time goes: by store, by cause and by kind of work, and its place under the roofline."""

from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from costmodel.features import extract
from costmodel.features.core.batching import in_chunks, machine_of
from costmodel.features.core.compiling import jitted
from costmodel.hardware.description import Hardware
from costmodel.lowering.lower import lower
from costmodel.lowering.tabulation.tabulate import tables_of
from costmodel.model.analytic import CAUSES, CYCLES, work_names
from costmodel.model.design import Design
from costmodel.model.model import Model
from costmodel.schedule.sketch import Schedule


def knows(model: Model, kind: str) -> bool:
    """Whether a model reads sketches, and was not trained only on the other kind of machine."""
    return not model.features.needs_tvm and kind in (model.provenance.listed("kinds") or [kind])


def breakdown(model: Model, schedule: Schedule, hardware: Hardware) -> dict[str, Any]:
    """Times in milliseconds, which add up to the model's prediction whichever way they are grouped.

    An ensemble's total is the geometric mean of its members', as its score is; the shares are their mean shares. What
    a bound adds is shared out in the same proportions.
    """
    machine = machine_of(hardware, schedule.sketch.target)
    values, mask, _ = in_chunks(
        partial(jitted(extract.rows, 0, (0,)), model.features, machine),
        tables_of(schedule.sketch),
        np.array([schedule.knobs], np.float32),
    )
    seconds, scores, memory = jitted(_seconds, 0, (0,))(model.design, model.weights, values[0], mask[0])
    members = np.asarray(seconds, np.float64)[:, mask[0]]
    shares = (members / np.maximum(members.sum((1, 2), keepdims=True), 1e-30)).mean(0)
    predicted = {name: None if np.isnan(ms) else float(ms) for name, ms in model.times(np.mean(scores)).items()}
    kinds = work_names(model.features.names, hardware.kind == "gpu")
    times = shares[:, : len(kinds)] * predicted["predicted_ms"]
    causes = [cause for cause in CAUSES if (cause, hardware.kind) != ("l3", "gpu")]

    def by_cause(work: np.ndarray) -> dict[str, float]:
        return {cause: float(work[[CYCLES[name][1] == cause for name in kinds]].sum()) for cause in causes}

    by_work = [
        {"work": name.partition(".")[2], "cause": CYCLES[name][1], "ms": ms}
        for name, ms in zip(kinds, times.sum(0).tolist())
        if ms > 0
    ]
    moved = float(memory[int(hardware.kind == "gpu")]) * 1e9 * hardware.memory_gb_per_s
    return predicted | {
        "by_cause": by_cause(times.sum(0)),
        "by_store": [
            {"store": name, "ms": float(work.sum()), "by_cause": by_cause(work)}
            for name, work in zip(_store_names(schedule), times, strict=True)
        ],
        "by_work": sorted(by_work, key=lambda row: -row["ms"]),
        "roofline": _roofline(schedule, hardware, moved, float(times.sum())),
    }


def _seconds(design: Design, weights: dict[str, Any], rows: Any, mask: Any) -> Any:
    """The seconds `[member, store, kind of work]`, the members' scores, and the seconds of all traffic to memory at the
    full bandwidth, were this a CPU and were it a GPU."""
    seconds = jax.vmap(lambda own: jax.vmap(design.member(own).seconds)(rows))(weights)
    analytic = design.member(jax.tree.map(lambda array: array[0], weights)).analytic
    cycles = jnp.where(mask[:, None], jax.vmap(analytic.at_one_cycle)(rows), 0.0).sum(0)
    names = [work_names(design.features.names, gpu) for gpu in (False, True)]
    memory = [cycles[own.index(f"{kind}.memory")] for own, kind in zip(names, ("cpu", "gpu"))]
    return seconds, design.scores(weights, rows[None], mask[None]), memory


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
    least = graph.bytes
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
