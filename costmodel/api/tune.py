"""Tuning: from a graph, or a network's tasks, to fast and verified kernels."""

import hashlib
import math
import re
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from costmodel import files
from costmodel.api.jobs import Packing, Sources, plan, runner_for
from costmodel.errors import CostModelError, log, require
from costmodel.files import PathLike
from costmodel.formats.log import ERRORS, Record
from costmodel.hardware import Hardware, Target
from costmodel.measure import Kernel, Runner, build, c_source
from costmodel.model.file import load_model
from costmodel.model.model import Model
from costmodel.schedule.sketch import Schedule
from costmodel.search import methods
from costmodel.search.constraints import Constraint
from costmodel.search.cpu import optional_packing
from costmodel.search.journal import Journal
from costmodel.search.objective import Objective
from costmodel.search.rules import Rule
from costmodel.search.space import Space
from costmodel.search.tuner import BATCH, Progress, Tuner

LOG = "records.json"


@dataclass(frozen=True, eq=False)
class Tuned:
    """One task's best schedule. `name` is its C function's; `best_ms` is None if it is only the model's guess."""

    name: str
    weight: float
    schedule: Schedule
    best_ms: float | None
    records: Sequence[Record] = field(repr=False)

    @property
    def curve(self) -> np.ndarray:
        """The best time in milliseconds after each trial; NaN until one succeeds."""
        return 1e3 * np.fmin.accumulate([record.time for record in self.records], dtype=float)

    @cached_property
    def kernel(self) -> Kernel:
        """A function on NumPy arrays, with `.source` and `.header`. For CPUs only."""
        return build(self.schedule, self.name)


@dataclass(frozen=True, eq=False)
class Tuning:
    """The result for each task, and the model as the trials left it. With one task, call this to run its kernel."""

    tasks: Sequence[Tuned]
    model: Model
    seconds: float

    @property
    def trials(self) -> int:
        return sum(len(task.records) for task in self.tasks)

    @property
    def best_ms(self) -> float | None:
        """The tasks' best times, summed by weight; None unless every task has one."""
        total = sum(task.weight * (task.best_ms or math.nan) for task in self.tasks)
        return None if math.isnan(total) else total

    @property
    def schedule(self) -> Schedule:
        return self._only.schedule

    @property
    def kernel(self) -> Kernel:
        return self._only.kernel

    def __call__(self, *inputs: Any) -> Any:
        return self.kernel(*inputs)

    @property
    def _only(self) -> Tuned:
        if len(self.tasks) != 1:
            raise CostModelError(f"This run tuned {len(self.tasks)} tasks. Pick one from `.tasks`.")
        return self.tasks[0]

    def plot(self, path: PathLike) -> None:
        """Draw the tuning curves, in the format of the file's suffix."""
        figure = require("matplotlib.figure", "plot").Figure(figsize=(7, 4), layout="constrained")
        kind, axes = Path(path).suffix[1:].lower() or "png", figure.subplots()
        if kind not in figure.canvas.get_supported_filetypes():
            raise CostModelError(f"{path}: cannot draw that kind of file. End its name in .png, .svg or .pdf.")
        for task in self.tasks:
            trials = np.arange(1, len(task.records) + 1)
            (line,) = axes.step(trials, task.curve, where="post", label=task.name)
            axes.plot(trials, [1e3 * record.time for record in task.records], ".", color=line.get_color(), alpha=0.3)
        axes.set(xlabel="trial", ylabel="milliseconds", yscale="log" if self.trials else "linear")
        axes.legend(fontsize="small", ncols=1 + len(self.tasks) // 12)
        with files.atomic(path) as file:
            figure.savefig(file, format=kind)


def tune(
    tasks: Sources,
    trials: int = 64,
    output: PathLike | None = None,
    *,
    model: Model | PathLike | None = None,
    hardware: Hardware | PathLike | None = None,
    target: Target | str | None = None,
    packing: Packing | None = None,
    runner: Runner | str = "c",
    method: str = methods.DEFAULT,
    evaluations: int = methods.EVALUATIONS,
    rules: Sequence[Rule] = (),
    constraints: Sequence[Constraint] = (),
    seed: int = 0,
) -> Tuning:
    """Tune a graph, several, or a network's task file, until `trials` schedules have been measured in all.

    With an `output` folder, each trial goes to its log at once, the trials already there count, and the kernels are
    written beside it. With no trials the result is the model's best guess, and nothing is built.
    """
    start = time.perf_counter()
    if trials < 0 or evaluations < 1:
        raise CostModelError(f"Cannot tune with {trials} trials of {evaluations} evaluations. Give positive numbers.")
    jobs, machine = plan(tasks, hardware, target, packing)
    search, timer = methods.method_named(method), runner_for(runner, machine) if trials else None
    starter = _starter(machine) if model is None else load_model(model)
    folder = None if output is None else Path(output)
    with files.claimed(folder) if folder else nullcontext():
        journal = Journal(folder and folder / LOG)
        progress = [Progress(Space(job.graph, job.target, [optional_packing, *rules]), job.weight) for job in jobs]
        for task in progress:
            task.resume(journal.records)
        spaces = [task.space for task in progress]
        rounds = max(math.ceil(trials / BATCH), len(spaces))
        objective = Objective(starter, machine, spaces, constraints, method in methods.DESCENDING, rounds * evaluations)
        tuner = Tuner(progress, objective, search, evaluations, seed)
        if others := len(journal.records) - tuner.trials:
            log.warning(
                "%s: %d records are of another task, machine or packing, and do not count.", journal.path, others
            )
        if timer:
            tuner.run(trials, journal, timer)
        if trials and not any(task.fastest(1) for task in progress):
            raise CostModelError(_all_failed(progress))
        results = [_result(tuner, task, len(progress) > 1) for task in progress]
        for result in results if folder else ():
            _write(result, folder / result.name if len(results) > 1 else folder, machine)  # type: ignore[operator, arg-type]
    return Tuning(results, objective.model, time.perf_counter() - start)


def _starter(machine: Hardware) -> Model:
    """The bundled model, with a warning if it has never seen this kind of machine."""
    if machine.kind != "cpu":
        log.warning("The starter model was trained on a CPU. For better guesses on %s, give --model.", machine.name)
    return load_model("x86")


def _all_failed(tasks: Sequence[Progress]) -> str:
    codes = [record.error for task in tasks for record in task.records]
    kinds = ", ".join(
        f"{codes.count(n)} {ERRORS[min(n, 8)] if n else 'without a usable time'}" for n in sorted(set(codes))
    )
    return (
        f"All {len(codes)} trials failed ({kinds}). See the warnings above, correct the cause, and ask for more trials."
    )


def _result(tuner: Tuner, task: Progress, several: bool) -> Tuned:
    graph, name = task.space.graph, "kernel"
    if several:
        main = max(graph.ops, key=lambda op: (len(op.reduce_axis), math.prod(op.shape) * bool(op.body)))
        label = re.sub("^[^a-z]+|[^a-z0-9_]", "", main.name.lower())[:40] or "kernel"
        name = f"{label}_{hashlib.sha256(graph.key.encode()).hexdigest()[:8]}"
    if fastest := task.fastest(1):
        return Tuned(name, task.weight, fastest[0], 1e3 * task.best, task.records)
    if tuner.trials:
        log.warning("%s has no successful trial, so its schedule is the model's guess and is not verified.", name)
    return Tuned(name, task.weight, tuner.guess(task).schedule, None, task.records)


def _write(result: Tuned, folder: Path, machine: Hardware) -> None:
    if not result.schedule.sketch.target.gpu:
        code = c_source(result.schedule, result.name, machine)
        files.write(folder / f"{result.name}.c", code.source)
        files.write(folder / f"{result.name}.h", code.header)
    files.write(folder / "schedule.py", result.schedule.python())
    rows = [(n, 1e3 * record.time, best) for n, (record, best) in enumerate(zip(result.records, result.curve), 1)]
    lines = [f"{n},{ms:.6g},{best:.6g}\n".replace("nan", "") for n, ms, best in rows]
    files.write(folder / "curve.csv", "trial,ms,best_ms\n" + "".join(lines))
