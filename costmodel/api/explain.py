"""`costmodel explain`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from costmodel.datasets.logs.paths import Paths
from costmodel.datasets.logs.records import check_ansor, read_schedule
from costmodel.errors import CostModelError, log
from costmodel.files import PathLike
from costmodel.formats.log import read_log
from costmodel.graph.workloads.labels import task_label
from costmodel.hardware.description import Hardware, check_kind
from costmodel.hardware.machines import assumed_hardware, generic_hardware, load_hardware
from costmodel.hardware.origin import Origin
from costmodel.lowering.lower import nest_of
from costmodel.lowering.tabulation.limits import exceeded
from costmodel.model.explain import breakdown, constants, differences, knows, unfitted
from costmodel.model.explain_knobs import Move, advise
from costmodel.model.explain_plot import check_plot, plot_explanation
from costmodel.model.file import load_model
from costmodel.model.model import Model
from costmodel.schedule.sketch import Schedule
from costmodel.search.knobs import domain_of
from costmodel.search.lattice import lengths


def explain(
    schedule: Schedule,
    other: Schedule | None = None,
    model: PathLike | Model = "x86",
    hardware: PathLike | Hardware | None = None,
    *,
    plot: PathLike | None = None,
) -> dict[str, Any]:
    """Where a schedule's predicted time goes, and which knob to move which way; with `other`, why one of them wins.

    `schedules` has an entry for each, `comparison` is None for one, and `notes` holds what a reader should know.
    `plot` names a .png, .svg or .pdf file for the roofline.
    """
    named = {"first": schedule} | ({} if other is None else {"second": other})
    for each in named.values():
        if not isinstance(each, Schedule):
            raise CostModelError(f"Give a schedule, not {each!r}. `read_schedule` and `sketch.schedule` make one.")
    return _explained([(name, each, None) for name, each in named.items()], model, hardware, plot)


def explain_log(
    path: PathLike,
    lines: Sequence[int] = (),
    model: PathLike | Model = "x86",
    hardware: PathLike | Hardware | None = None,
    *,
    plot: PathLike | None = None,
    tasks: Any = None,
    workloads: Paths = None,
) -> dict[str, Any]:
    """`explain` for one or two lines of a log, or else for its fastest record, with their measured times."""
    if len(lines) > 2:
        raise CostModelError(f"{len(lines)} lines were given. Give one --line to explain, or two to compare.")
    check_ansor(path)
    records = read_log(path, skip=(lambda _: None) if lines else log.warning)
    timed = {each.line: (each.time * 1e3, each.key) for each in records if not math.isnan(each.time)}
    if not lines:
        if not timed:
            raise CostModelError(f"{path}: holds no measured record, so none is the best. Choose one with --line.")
        lines = [min(timed, key=timed.__getitem__)]
        if (count := len({key for _, key in timed.values()})) > 1:
            log.info(f"{path} holds {count} tasks; this is its fastest record. `costmodel show` gives each task's.")
    chosen = [
        (f"line {line}", read_schedule(path, line, tasks, workloads), timed[line][0] if line in timed else None)
        for line in lines
    ]
    target = chosen[0][1].sketch.target
    hardware = Origin.of(path, hardware).machine(target)
    if hardware is None:
        log.warning(f"{path}: nothing names the machine of this log, so a generic one is assumed. Give --hardware.")
    return _explained(chosen, model, hardware or generic_hardware(target), plot)


def _explained(
    chosen: list[tuple[str, Schedule, float | None]],
    source: PathLike | Model,
    hardware: PathLike | Hardware | None,
    plot: PathLike | None,
) -> dict[str, Any]:
    if plot is not None:
        check_plot(plot)
    model, target, notes = load_model(source), chosen[0][1].sketch.target, []
    kind = "gpu" if target.gpu else "cpu"
    own = model.hardware if model.hardware and model.hardware.kind == kind else None
    machine = load_hardware(hardware or assumed_hardware(target, own))
    for _, schedule, _ in chosen:
        check_kind(machine, schedule.sketch.target)
    scorer = timer = model
    if not knows(model, kind):
        scorer = timer = unfitted()
        notes.append(
            f"The model was not trained on {kind.upper()} sketches, so every figure comes from the unfitted analytic "
            "model. Give a model trained on this machine's logs for better ones."
        )
    elif constants(model) is None:
        timer = unfitted()
        notes.append(
            "The model has no analytic part, so times come from the unfitted analytic model. Scores and advice are "
            "the model's own."
        )
    schedules = [
        {
            "name": name,
            "workload_key": schedule.sketch.graph.key,
            "task": task_label(schedule.sketch.graph.key, schedule.sketch.graph),
            "measured_ms": measured,
            "over_limits": exceeded(nest_of(schedule), schedule.sketch.target),
        }
        | breakdown(timer, schedule, machine)
        | advise(scorer, schedule, machine, list(_moves(schedule)))
        for name, schedule, measured in chosen
    ]
    comparison = _compared(schedules, [each for _, each, _ in chosen], notes) if len(chosen) == 2 else None
    explained = {
        "hardware": machine.name,
        "times_from": "model" if timer is model else "unfitted",
        "scores_from": "model" if scorer is model else "unfitted",
        "notes": notes,
        "schedules": schedules,
        "comparison": comparison,
    }
    if plot is not None:
        plot_explanation(explained, plot)
    return explained


def _moves(schedule: Schedule) -> Iterator[Move]:
    """Each knob's next valid value down and up. Where a split has no room left, another of its tiles gives way."""
    now = schedule.knobs
    for group in domain_of(schedule.sketch).groups:
        for knob, cap in zip(group.columns, group.caps):
            others = [n for n in group.columns if n != knob]
            room = -(-group.extent // math.prod(now[n] for n in others))
            values = group.depths or lengths(room, cap, group.exact)
            below, above = [v for v in values if v < now[knob]], [v for v in values if v > now[knob]]
            yield from ({knob: value} for value in below[-1:] + above[:1])
            for n in () if above else others:
                factor = next((f for f in range(2, min(now[n], cap // now[knob]) + 1) if now[n] % f == 0), None)
                if factor:
                    yield {knob: now[knob] * factor, n: now[n] // factor}


def _compared(both: list[dict[str, Any]], schedules: list[Schedule], notes: list[str]) -> dict[str, Any]:
    """One that breaks a limit and never ran loses; otherwise the higher score wins."""
    standing = [(not each["over_limits"] or each["measured_ms"] is not None, each["score"]) for each in both]
    won = int(standing[1] > standing[0])
    winner, loser, tied = both[won], both[1 - won], standing[0] == standing[1]
    saved = differences(winner, loser)
    if tied:
        reason = "The model cannot tell these two apart."
    elif standing[0][0] != standing[1][0]:
        reason = f"{winner['name'].capitalize()} wins, since the other cannot run: {loser['over_limits'][0]}"
    elif winner["predicted_ms"] >= loser["predicted_ms"]:
        reason = f"The model prefers {winner['name']}, but the unfitted analytic model does not, so cannot say why."
    else:
        gains = [row for row in saved["saved_by_work"] if row["ms"] >= 0.1 * saved["saved_by_work"][0]["ms"]][:3]
        reason = (
            f"{winner['name'].capitalize()} is predicted to be {loser['predicted_ms'] / winner['predicted_ms']:.2f} "
            "times as fast. It saves most on "
            + ", ".join(f"{row['work'].replace('_', ' ')} ({row['ms']:.3g} ms)" for row in gains)
            + "."
        )
    if winner["workload_key"] != loser["workload_key"]:
        notes.append("These are schedules of different tasks, and a model learns to rank within one.")
    if not tied and (winner["measured_ms"] or 0) > (loser["measured_ms"] or math.inf):
        notes.append(f"The measurements disagree with the model: {loser['name']} was the faster.")
    first, second = (dict(zip((knob.name for knob in each.sketch.knobs), each.knobs)) for each in schedules)
    return {
        "winner": None if tied else won,
        "reason": reason,
        **saved,
        "same_sketch": schedules[0].sketch.steps == schedules[1].sketch.steps,
        "knobs": {name: [value, second[name]] for name, value in first.items() if second.get(name, value) != value},
    }
