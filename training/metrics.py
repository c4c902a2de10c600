"""How good a ranking is, task by task. A record without a score ranks last."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from costmodel.datasets.dataset import Dataset
from costmodel.model.model import Model

MIN_RECORDS = 16
"""Tasks with fewer measured records are left out of the means."""

METRICS = ("pairwise", "top1", "top5", "kendall_tau", "recall@1", "recall@5", "recall@10")
TUNER_METRICS = ("close", "picked5")
"""Those that tables of Triton's timings add."""
_BATCH = 8192


def member_scores(model: Model, data: Dataset) -> np.ndarray:
    """Each member's score of each record, as `[record, member]`; NaN for an invalid record."""
    model.require(data.features)
    if data.kernels:
        scores = np.zeros((len(data), model.design.network.members), np.float32)
        for own, which in by_kernel(model, data):
            scores[which] = member_scores(own, replace(data.select(which), kernels={}))
        return scores
    data, parts = data.narrowed(model.features), [np.zeros((0, model.design.network.members), np.float32)]
    for start in range(0, len(data), _BATCH):
        parts.append(model.score_rows(*data.padded(slice(start, start + _BATCH))))
    scores, valid = np.concatenate(parts), data.records["stores"] > 0
    model.checked(scores[valid])
    return np.where(valid[:, None], scores, np.nan)


def by_kernel(model: Model, data: Dataset) -> list[tuple[Model, np.ndarray]]:
    """For each block program, the model that scores it and the mask of its records."""
    names = np.array([task.key.partition(" ")[0] for task in data.tasks])[data.records["task"]]
    return [(model.for_kernel(name, data.kernels[name]), names == name) for name in dict.fromkeys(names.tolist())]


def picks(scores: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The times in the order of falling score; of two with equal scores, the slower first."""
    return times[np.lexsort((-times, -np.nan_to_num(scores, nan=-np.inf)))]


def pairwise(scores: np.ndarray, times: np.ndarray) -> float:
    """The share of pairs of unequal time that are put in order; a tied score counts half."""
    right, wrong, pairs, _ = _pairs(scores, times)
    return 0.5 + (right - wrong) / (2 * pairs)


def _pairs(scores: np.ndarray, times: np.ndarray) -> tuple[int, ...]:
    """Pairs in order, out of order, of unequal time, and of unequal score."""
    scores, counts = np.nan_to_num(scores, nan=-np.inf), np.zeros(4, np.int64)
    for start in range(0, len(times), 1024):
        faster, higher, lower = (
            compare(values[start : start + 1024, None], values)
            for compare, values in ((np.less, times), (np.greater, scores), (np.less, scores))
        )
        counts += [np.count_nonzero(mask) for mask in (faster & higher, faster & lower, faster, higher)]
    return tuple(counts.tolist())


def task_metrics(scores: np.ndarray, times: np.ndarray) -> dict[str, float]:
    """top-k: the best time over the best among the k highest scores. recall@k: the share of those k that are among
    the k fastest. Kendall's tau is tau-b."""
    right, wrong, pairs, scored = _pairs(scores, times)
    chosen, fastest = picks(scores, times), np.sort(times)
    return {
        "pairwise": 0.5 + (right - wrong) / (2 * pairs),
        **{f"top{k}": float(fastest[0] / chosen[:k].min()) for k in (1, 5)},
        "kendall_tau": (right - wrong) / max(float(np.sqrt(float(pairs) * scored)), 1.0),
        **{f"recall@{k}": float(np.mean(chosen[:k] <= fastest[:k][-1])) for k in (1, 5, 10)},
    }


def tuner_metrics(scores: np.ndarray, times: np.ndarray) -> dict[str, float | None]:
    """close: pairwise among the records within twice the best time; None if there is no such pair. picked5: top-5
    where a record that failed, and so has an infinite time, can be picked too, and wastes its place."""
    near = times < 2 * times.min()
    close = pairwise(scores[near], times[near]) if np.ptp(times[near]) else None
    return {"close": close, "picked5": float(times.min() / picks(scores, times)[:5].min())}


def timed_tasks(data: Dataset, scores: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Each task's number, with the scores and times of its measured records."""
    times = data.records["time"]
    kept = [(task, own[np.isfinite(times[own])]) for task, own in data.by_task()]
    return [(task, scores[own], times[own]) for task, own in kept]


def summarise(data: Dataset, scores: np.ndarray) -> dict[str, Any]:
    """Unweighted means over tasks (None if no task can be judged), the figures `by_task`, and the `skipped` tasks."""
    rows: list[dict[str, Any]] = []
    skipped, every = [], dict(data.by_task()) if data.features.of_blocks else {}
    for task, own, times in timed_tasks(data, scores):
        about = {"workload_key": data.tasks[task].key, "machine": data.tasks[task].machine, "records": len(times)}
        if len(times) < MIN_RECORDS or times.min() == times.max():
            reason = f"fewer than {MIN_RECORDS} measured records" if len(times) < MIN_RECORDS else "all times are equal"
            skipped.append(about | {"reason": reason})
        else:
            rows.append(
                about
                | {"best_ms": 1e3 * float(times.min()), "median_ms": 1e3 * float(np.median(times))}
                | task_metrics(own, times)
            )
            if every:
                rows[-1] |= tuner_metrics(scores[every[task]], np.nan_to_num(data.times[every[task]], nan=np.inf))
    figures = {
        name: [row[name] for row in rows if row[name] is not None] for name in METRICS + TUNER_METRICS * bool(every)
    }
    means = {name: float(np.mean(own)) if own else None for name, own in figures.items()}
    return {
        "tasks": len(rows),
        "records": sum(row["records"] for row in rows),
        **means,
        "by_task": rows,
        "skipped": skipped,
    }


def network_score(tasks: Sequence[tuple[float, np.ndarray, np.ndarray]], k: int) -> float:
    """A network's top-k score: the weighted sum of its tasks' best times, over that of the best times among the top k.

    Each task gives its weight, scores and times.
    """
    best = sum(weight * times.min() for weight, _, times in tasks)
    return float(best / sum(weight * picks(scores, times)[:k].min() for weight, scores, times in tasks))
