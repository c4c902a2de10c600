"""results.json and results.csv."""

import csv
import io
import platform
from importlib import metadata
from typing import Any

import numpy as np
from scipy.special import stdtrit

from costmodel import __version__
from costmodel.training.experiments.plan import Grid, Plan, variant_settings
from costmodel.training.metrics import METRICS

VERSION = 1
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "rax", "numpy", "xgboost", "xgboost-cpu")
_COLUMNS = ("data", "variant", "seed", *METRICS, "tasks", "records", "train_records", "train_seconds")


def versions() -> dict[str, str]:
    installed = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {"costmodel": __version__, "python": platform.python_version(), **installed}


def estimate(values: list[float]) -> dict[str, float | None]:
    """The mean, and Student's 95% interval for it; one value has no interval."""
    mean, count = float(np.mean(values)), len(values)
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    half = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(count))
    return {"mean": mean, "low": mean - half, "high": mean + half}


def spelled(figure: dict[str, Any]) -> str:
    """An estimate as `0.812 ± 0.004`."""
    return f"{figure['mean']:.3f}" + ("" if figure["high"] is None else f" ± {figure['high'] - figure['mean']:.3f}")


def summary(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each data set and variant, over its seeds."""
    cells: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in runs:
        cells.setdefault((run["data"], run["variant"]), []).append(run)
    return [
        {"data": data, "variant": variant, "seeds": [run["seed"] for run in own]}
        | {name: estimate([run[name] for run in own]) for name in (*METRICS, "train_seconds")}
        for (data, variant), own in cells.items()
    ]


def gathered(plan: Plan, grid: Grid, data: dict[str, Any]) -> dict[str, Any]:
    """What results.json holds."""
    settings, runs, missing = plan.experiment, [], []
    for key in ((*cell, seed) for cell in settings.cells() for seed in settings.seeds):
        names = dict(zip(("data", "variant", "seed"), key))
        if key in grid and (result := grid[key].result()):
            runs.append(
                names | {"model": grid[key].model_path.name if grid[key].method == "network" else None} | result
            )
        else:
            missing.append(names)
    about = {"version": VERSION, "name": settings.name, "versions": versions(), "seeds": settings.seeds}
    about |= {"config": settings, "data": data, "variants": {n: variant_settings(plan, n) for n in settings.variants}}
    return about | {"summary": summary(runs), "missing": missing, "runs": runs}


def as_csv(runs: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_COLUMNS, *([_inert(run[name]) for name in _COLUMNS] for run in runs)])
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would take some texts for formulas; an apostrophe keeps them text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
