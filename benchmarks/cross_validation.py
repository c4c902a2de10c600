"""The default recipe beside the last release's, cross-validated over the tasks of a train list.

    python benchmarks/cross_validation.py DATA MACHINE [--folds 3] [--seeds 0 1]

Each seed divides the tasks anew. A task's figure is its mean over the seeds, and the intervals are Student's 95%
intervals over the tasks. That of a difference is paired.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import release
from scipy import stats

import costmodel

FIGURES = ("pairwise", "top1", "top5")
FEWEST_RECORDS = 16


def figures_by_task(data: Path, machine: str, folds: int, seeds: list[int]) -> np.ndarray:
    """`[task, figure]`, each from models that did not train on that task."""
    folder = data / ("cpu" if machine == "epyc-zen3" else "roller")
    lists = folder / f"splits/{machine}-train.txt"
    records = costmodel.load_dataset(lists=lists, tasks=folder / "network_info/all_tasks.pkl")
    task_of = records.records["task"]
    tasks = np.flatnonzero(np.bincount(task_of[records.usable]) >= FEWEST_RECORDS)
    found = np.zeros((len(records.tasks), len(FIGURES)))
    for seed in seeds:
        for held_out in np.array_split(np.random.default_rng(seed).permutation(tasks), folds):
            model = costmodel.fit(records.select(~np.isin(task_of, held_out)), seed=seed)
            for task in held_out:
                verdict = costmodel.evaluate(model, records.select(task_of == task))
                found[task] += [verdict[name] for name in FIGURES]
    return found[tasks] / len(seeds)


def report(label: str, by_task: np.ndarray) -> None:
    half_widths = stats.sem(by_task) * stats.t.ppf(0.975, len(by_task) - 1)
    cells = [f"{name} {mean:.3f} ± {half:.3f}" for name, mean, half in zip(FIGURES, by_task.mean(0), half_widths)]
    print(f"{label:>10}: {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("machine", choices=("epyc-zen3", "v100", "k80", "mi50"))
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    arguments = (options.data, options.machine, options.folds, options.seeds)
    ours = figures_by_task(*arguments)
    report("ours", ours)
    with tempfile.TemporaryDirectory() as scratch:
        theirs = release.call(release.install(Path(scratch)), figures_by_task, *arguments)
    report("release", theirs)
    report("difference", ours - theirs)


if __name__ == "__main__":
    main()
