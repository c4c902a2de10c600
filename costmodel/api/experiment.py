"""`costmodel experiment`."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from costmodel import files
from costmodel.api.progress import progress
from costmodel.api.sources import Paths, Reading, Sources, find_logs, listed
from costmodel.config import locate, shipped
from costmodel.errors import CostModelError, log, require
from costmodel.files import PathLike
from costmodel.hardware import load_hardware
from costmodel.search.journal import claimed
from costmodel.training.experiments import jobs, results
from costmodel.training.experiments.cache import digest, load_data, save_data
from costmodel.training.experiments.plan import Plan, selected
from costmodel.training.experiments.report import as_html
from costmodel.training.experiments.settings import Data, beside, load_experiment


def experiment(
    config: PathLike,
    output: PathLike,
    *,
    data: PathLike | None = None,
    only: str | Iterable[str] | None = None,
    cache: PathLike | None = None,
    workloads: Paths = None,
) -> dict[str, Any]:
    """Run a config's grid of data sets, variants and seeds, and return what `results.json` in `output` then holds.

    The config's paths start at `data`, by default its own folder. `only` names the data sets and variants to run now.
    Finished work is kept in `cache`, by default inside `output`, and is not done again.
    """
    path, folder = locate(config, "experiments"), Path(output)
    settings, recipes = load_experiment(path)
    logs = _Logs(path, settings.data, Path(data or path.parent), listed(workloads))
    plan = Plan(settings, recipes, logs.digest, Path(cache or folder / "cache").absolute())
    wanted = selected(settings, listed(only))
    grid: dict[tuple[str, str, int], jobs.Job] = {}
    for cell in settings.cells():
        try:
            grid |= {(*cell, seed): plan.job(*cell, seed) for seed in settings.seeds}
        except CostModelError:
            if cell in wanted:  # the logs of the others need not be at hand
                raise
    with claimed(folder):
        _run([job for key, job in grid.items() if key[:2] in wanted], logs)
        runs, missing = [], []
        for key in ((*cell, seed) for cell in settings.cells() for seed in settings.seeds):
            names = dict(zip(("data", "variant", "seed"), key))
            if key in grid and (result := grid[key].result()):
                model = grid[key].model_path.name if grid[key].method == "network" else None
                runs.append(names | {"model": model} | result)
            else:
                missing.append(names)
        found = {
            "version": results.VERSION,
            "name": settings.name,
            "versions": results.versions(),
            "seeds": settings.seeds,
            "config": settings,
            "data": logs.described,
            "variants": {name: _settings(plan, name) for name in settings.variants},
            "summary": results.summary(runs),
            "missing": missing,
            "runs": runs,
        }
        files.write(folder / "results.json", text := msgspec.json.encode(found) + b"\n")
        found = msgspec.json.decode(text)
        files.write(folder / "results.csv", results.as_csv(runs))
        files.write(folder / "report.html", as_html(found))
    return found


def _settings(plan: Plan, name: str) -> dict[str, Any]:
    variant, recipe = plan.experiment.variants[name], plan.recipes[name]
    used = {"network": {"recipe": recipe}, "xgboost": {"features": recipe.features, "trees": variant.trees}}
    common = {"method": variant.method, "init": variant.init, "records_per_task": variant.records_per_task}
    return common | used.get(variant.method, {})  # type: ignore[operator]


def _run(wanted: list[jobs.Job], logs: "_Logs") -> None:
    pending = [job for wave in jobs.waves(wanted) for job in wave]
    if any(job.trees for job in pending):
        require("xgboost", "xgboost")
    log.info(f"{sum(job.result() is not None for job in wanted)} of {len(wanted)} runs are already made.")
    for number, job in enumerate(pending, 1):
        for part in job.needs():
            if load_data(part.path(job.cache)) is None:
                paths, reading = logs.sources[part.logs]
                log.info(f"Featurising {len(paths)} logs...")
                sources = Sources(paths, physics=part.columns.needs_hardware, **reading)
                save_data(sources.stream(part.columns), part.path(job.cache))
        try:
            with progress("training") as report:
                jobs.run(job, report)
        except CostModelError as error:
            raise CostModelError(f"{logs.config}: {job.label}: {error}") from error
        result = job.result() if job.test else None
        figures = f"pairwise {result['pairwise']:.3f}, top-5 {result['top5']:.3f}" if result else "trained"
        log.info(f"[{number}/{len(pending)}] {job.label}: {figures}")


class _Logs:
    """Finds each data set's files when they are first asked for, and takes their digests."""

    def __init__(self, config: Path, sets: dict[str, Data], root: Path, workloads: list[PathLike]) -> None:
        self.config, self.sets, self.root, self.workloads = config, sets, root, workloads
        self.described: dict[str, dict[str, Any]] = {}
        self.sources: dict[str, tuple[list[str], Reading]] = {}
        self._digests: dict[tuple[str, str], str] = {}

    def digest(self, name: str, side: str) -> str:
        """Covers all that the features and the grouping into tasks depend on, but not where the files lie."""
        if (name, side) not in self._digests:
            try:
                self._digests[name, side] = self._find(name, side)
            except CostModelError as error:
                hint = f"Its paths start at {self.root}; --data changes that."
                raise CostModelError(f"{self.config}: data set {name!r}: {error} {hint}") from error
        return self._digests[name, side]

    def _find(self, name: str, side: str) -> str:
        data = self.sets[name]
        named, lists, tasks = (
            [self.root / each for each in listed(getattr(data, key))] for key in (side, f"{side}_list", "tasks")
        )
        paths = find_logs(named, lists)
        if side == "test":
            trained = {Path(path).resolve() for path in self.sources[self.digest(name, "train")][0]}
            if both := sum(Path(path).resolve() in trained for path in paths):
                log.warning(f"Data set {name!r} tests on {both} logs that it also trains on.")
        hardware = load_hardware(beside(data.hardware, self.root, "hardware")) if data.hardware else None
        folders = [Path(path).absolute().parent for path in paths]
        numbers = {folder: n for n, folder in enumerate(dict.fromkeys(folders))}
        names, known = sorted({folder.name.lower() for folder in numbers}), shipped("hardware")
        machines = hardware or [load_hardware(each) for each in (names if set(names) <= set(known) else known)]
        content = _sha256([*paths, *tasks, *self.workloads])
        key = digest(content, [(each.name, numbers[each]) for each in folders], machines, data.same_machine)
        self.described.setdefault(name, {})[side] = {"files": len(paths), "sha256": content}
        reading = Reading(tasks=tasks, workloads=self.workloads, hardware=hardware, same_machine=data.same_machine)
        self.sources[key] = paths, reading
        return key


def _sha256(paths: list[PathLike]) -> str:
    """Of the files' own SHA-256 digests, in order."""
    return hashlib.sha256(b"".join(hashlib.sha256(files.read_bytes(path)).digest() for path in paths)).hexdigest()
