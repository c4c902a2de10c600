"""`costmodel tune`: find a fast, verified kernel."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import costmodel
from costmodel import files
from costmodel.cli.common import options
from costmodel.cli.common.output import PREDICTED, emit, predicted, say, table
from costmodel.cli.common.tasks import Packing, RunnerName, TargetText, What, read_sources
from costmodel.errors import CostModelError, log
from costmodel.features.core.flags import optimise_less
from costmodel.graph.workloads.labels import task_label
from costmodel.plugins import load_plugins
from costmodel.workers import share_gpu


def command(
    what: What,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FOLDER", help="For the log and kernels; a rerun goes on.")
    ] = None,
    trials: Annotated[int, typer.Option(min=0, help="Measurements in all. With 0, the model's best guess.")] = 64,
    model: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="The model to start from; by default x86 or gpu.")
    ] = None,
    save_model: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the fine-tuned model.")] = None,
    search: Annotated[str | None, typer.Option(metavar="gradient|hybrid|evolution|random", help="The method.")] = None,
    evaluations: Annotated[int | None, typer.Option(min=1, help="Model evaluations in one round of search.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the tuning curve.")] = None,
    packing: Packing = None,
    runner: RunnerName = "c",
    target: TargetText = None,
    hardware: options.Machine = None,
    workloads: options.Workloads = None,
    seed: options.Seed = 0,
    plugins: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Tune an operator, as in: costmodel tune matmul n=512 m=512 k=512 -o out. Or tune a network's task file."""
    optimise_less()
    share_gpu()
    load_plugins(plugins)
    sources = read_sources(what, workloads)
    if save_model:
        files.check_output(save_model, "model", [model] if model else [])
    log.info("Loading the model...")
    if plot:
        files.plot_format(plot)
    named = [os.path.abspath(path) for path in (save_model, plot, output and output / files.TUNING_LOG) if path]
    if len(set(named)) < len(named):
        raise CostModelError("The log, --save-model and --plot need a file each. Choose different paths.")
    given: dict[str, Any] = {"model": model, "method": search, "evaluations": evaluations, "packing": packing}
    settings = {name: value for name, value in given.items() if value is not None}
    result = costmodel.tune(
        sources, trials, output, hardware=hardware, target=target, runner=runner, seed=seed, **settings
    )
    rows = [(t.name, t.schedule.sketch.graph.key, t.weight, len(t.records), t.best_ms) for t in result.tasks]
    guesses = [
        {name: getattr(task, name) for name in ("predicted_ms", "low_ms", "high_ms") if task.predicted_ms}
        for task in result.tasks
    ]
    if json:
        names = ("name", "key", "weight", "trials", "best_ms")
        tasks = [dict(zip(names, row)) | guess for row, guess in zip(rows, guesses)]
        emit({"best_ms": result.best_ms, "trials": result.trials, "seconds": result.seconds, "tasks": tasks})
    else:
        if output is None:
            say("\n".join(task.schedule.python() for task in result.tasks))
        shown = [
            (name, task_label(key, task.schedule.sketch.graph), *rest, *[predicted(guess)] * any(guesses))
            for (name, key, *rest), task, guess in zip(rows, result.tasks, guesses)
        ]
        table(["kernel", "task", "weight", "trials", "best ms", *[PREDICTED] * any(guesses)], shown)
        best = "not measured" if result.best_ms is None else f"{result.best_ms:.4g}"
        say(f"best_ms: {best}\ntrials: {result.trials}\nseconds: {result.seconds:.1f}")
    if save_model:
        result.model.save(save_model)
    if plot:
        result.plot(plot)
