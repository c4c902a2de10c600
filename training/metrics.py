"""How good a ranking or a predicted time is, task by task. A record without a score ranks last."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from costmodel.datasets.dataset import Dataset
from costmodel.datasets.problems import HOST_BOUND_REASON
from costmodel.model.kinds import KINDS, LOOP_NESTS
from costmodel.model.model import Model

MIN_RECORDS = 16
"""Tasks with fewer measured records are left out of the means."""

METRICS = ("pairwise", "top1", "top5", "kendall_tau", "recall@1", "recall@5", "recall@10")
"""The metrics of every kind of program whose records are ranked."""
TIME_METRICS = ("relative_error", "median_error")
"""Those of any other: the mean and the median of `|predicted - measured| / measured`."""

_RECORDS_AT_ONCE = 8192
_PAIR_ROWS_AT_ONCE = 1024
_FAILED_SLOWDOWN = 1e5
"""TenSet and TLP count a record that failed as this many times slower than its task's best."""


class ScoredTask(NamedTuple):
    """A task's number in its data set, with the scores and the times of some of its records."""

    task: int
    scores: np.ndarray
    times: np.ndarray


class _PairCounts(NamedTuple):
    """How many pairs of records are in order, out of order, of unequal time, and of unequal score."""

    concordant: int
    discordant: int
    unequal_times: int
    unequal_scores: int

    @property
    def accuracy(self) -> float:
        return 0.5 + (self.concordant - self.discordant) / (2 * self.unequal_times)

    @property
    def kendall_tau(self) -> float:
        scale = float(np.sqrt(float(self.unequal_times) * self.unequal_scores))
        return (self.concordant - self.discordant) / max(scale, 1.0)


def validation_name(model: Model) -> str:
    """What a model's learning curves hold: `pairwise`, or where records are not ranked the `closeness` as accuracy."""
    return KINDS[model.features.kind or LOOP_NESTS.name].validation_figure


def member_scores(model: Model, data: Dataset) -> np.ndarray:
    """Each member's score of each record, as `[record, member]`. An invalid record gets NaN."""
    model.require(data.features)
    data = data.narrowed(model.features)
    chunks = [np.zeros((0, model.design.network.members), np.float32)]
    for start in range(0, len(data), _RECORDS_AT_ONCE):
        rows, mask = data.padded(slice(start, start + _RECORDS_AT_ONCE))
        chunks.append(model.score_rows(rows, mask))
    scores = np.concatenate(chunks)
    valid = data.records["stores"] > 0
    model.checked(scores[valid])
    return np.where(valid[:, None], scores, np.nan)


def picks(scores: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The times in the order of falling score. Of two with equal scores, the slower comes first."""
    return times[np.lexsort((-times, -np.nan_to_num(scores, nan=-np.inf)))]


def pairwise(scores: np.ndarray, times: np.ndarray) -> float:
    """The share of pairs of unequal time that are put in order. A tied score counts half."""
    return _count_pairs(scores, times).accuracy


def closeness(scores: np.ndarray, times: np.ndarray) -> float:
    """The mean ratio of the shorter to the longer of the measured time and the one that the score stands for."""
    return float(np.mean(np.exp(-np.abs(scores + np.log(times)))))


def relative_errors(scores: np.ndarray, times: np.ndarray) -> np.ndarray:
    """`|predicted - measured| / measured`, for scores that are minus the logarithm of the seconds.

    A record without a score counts as if it were predicted to take no time.
    """
    predicted = np.nan_to_num(np.exp(-scores.astype(np.float64)), nan=0.0)
    return np.abs(predicted / times - 1)


def _count_pairs(scores: np.ndarray, times: np.ndarray) -> _PairCounts:
    scores = np.nan_to_num(scores, nan=-np.inf)
    counts = np.zeros(len(_PairCounts._fields), np.int64)
    for start in range(0, len(times), _PAIR_ROWS_AT_ONCE):
        rows = slice(start, start + _PAIR_ROWS_AT_ONCE)
        faster = times[rows, None] < times
        higher = scores[rows, None] > scores
        lower = scores[rows, None] < scores
        counts += [np.count_nonzero(pairs) for pairs in (faster & higher, faster & lower, faster, higher)]
    return _PairCounts(*counts.tolist())


def task_metrics(scores: np.ndarray, times: np.ndarray) -> dict[str, float]:
    """The `METRICS` of one task's measured records.

    Top-k is the best time over the best among the k highest scores. Recall@k is the share of those k that are among the
    k fastest. Kendall's tau is tau-b.
    """
    pairs = _count_pairs(scores, times)
    picked = picks(scores, times)
    fastest = np.sort(times)
    return {
        "pairwise": pairs.accuracy,
        **{f"top{k}": float(fastest[0] / picked[:k].min()) for k in (1, 5)},
        "kendall_tau": pairs.kendall_tau,
        **{f"recall@{k}": float(np.mean(picked[:k] <= fastest[:k][-1])) for k in (1, 5, 10)},
    }


def _close(scores: np.ndarray, times: np.ndarray) -> float | None:
    """The pairwise accuracy among the records within twice the best time, or None if they have no pair."""
    near = times < 2 * times.min()
    return pairwise(scores[near], times[near]) if np.ptp(times[near]) else None


def _picked5(scores: np.ndarray, times: np.ndarray) -> float:
    """The top-5 score where a record that failed can be picked too, and wastes its place."""
    return float(times.min() / picks(scores, times)[:5].min())


EXTRA_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float | None]] = {"close": _close, "picked5": _picked5}
"""The metrics that a kind of program can add. They take all of a task's records, with infinity for a missing time."""


def timed_tasks(data: Dataset, scores: np.ndarray) -> list[ScoredTask]:
    """Each task with its measured records."""
    tasks = []
    for task, records in data.by_task():
        measured = records[np.isfinite(data.times[records])]
        tasks.append(ScoredTask(task, scores[measured], data.times[measured]))
    return tasks


def tried_tasks(data: Dataset, scores: np.ndarray) -> list[ScoredTask]:
    """Each task that has a time, with its measured records and those that failed, whose time is infinite."""
    measured = np.isfinite(data.times)
    tried = measured | (data.records["error"] != 0)
    times = np.where(measured, data.times, np.inf)
    tasks = []
    for task, records in data.by_task():
        if measured[records].any():
            kept = records[tried[records]]
            tasks.append(ScoredTask(task, scores[kept], times[kept]))
    return tasks


def reason_to_skip(times: np.ndarray) -> str | None:
    """Why a task with these measured times cannot be judged, or None if it can."""
    if len(times) < MIN_RECORDS:
        return f"fewer than {MIN_RECORDS} measured records"
    return "all times are equal" if times.min() == times.max() else None


def summarise(data: Dataset, scores: np.ndarray) -> dict[str, Any]:
    """The metrics as JSON: their unweighted means over tasks, the figures `by_task`, and the `skipped` tasks.

    A mean is None if no task can be judged.
    """
    if not data.kind.ranks_records:
        return _summarise_times(data, scores)
    extra_names = data.kind.extra_metrics
    all_records = dict(data.by_task())
    judged: list[dict[str, Any]] = []
    skipped = []
    for task, measured_scores, times in timed_tasks(data, scores):
        row = {"workload_key": data.tasks[task].key, "machine": data.tasks[task].machine, "records": len(times)}
        reason = reason_to_skip(times)
        if reason:
            skipped.append(row | {"reason": reason})
            continue
        milliseconds = {"best_ms": 1e3 * float(times.min()), "median_ms": 1e3 * float(np.median(times))}
        records = all_records[task]
        all_times = np.nan_to_num(data.times[records], nan=np.inf)
        extra = {name: EXTRA_METRICS[name](scores[records], all_times) for name in extra_names}
        judged.append({**row, **milliseconds, **task_metrics(measured_scores, times), **extra})
    return {
        "tasks": len(judged),
        "records": sum(row["records"] for row in judged),
        **{name: _mean([row[name] for row in judged]) for name in (*METRICS, *extra_names)},
        "by_task": judged,
        "skipped": skipped,
    }


def _summarise_times(data: Dataset, scores: np.ndarray) -> dict[str, Any]:
    """The same for records that are not ranked. Their `TIME_METRICS` are over all the records, and not over tasks."""
    judged = []
    skipped = []
    for number, own_scores, times in timed_tasks(data, scores):
        task = data.tasks[number]
        hardware = task.hardware.name if task.hardware else None
        row = {"workload_key": task.key, "machine": task.machine, "hardware": hardware, "records": len(times)}
        if not len(times):
            skipped.append(row | {"reason": "no measured records"})
        elif data.kind.is_host_bound(task.key):
            skipped.append(row | {"reason": HOST_BOUND_REASON})
        else:
            judged.append(row | _time_metrics(own_scores, times))
    counted = judged_by_time(data)
    overall = _time_metrics(scores[counted], data.times[counted])
    return {"tasks": len(judged), "records": int(counted.sum()), **overall, "by_task": judged, "skipped": skipped}


def judged_by_time(data: Dataset) -> np.ndarray:
    """Which records have a time that a predicted one can be held against."""
    return np.isfinite(data.times) & data.trusted


def _time_metrics(scores: np.ndarray, times: np.ndarray) -> dict[str, float | None]:
    if not len(times):
        return dict.fromkeys(TIME_METRICS)
    errors = relative_errors(scores, times)
    return dict(zip(TIME_METRICS, (float(errors.mean()), float(np.median(errors)))))


def _mean(figures: list[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return float(np.mean(known)) if known else None


def network_score(tasks: Sequence[tuple[float, np.ndarray, np.ndarray]], k: int) -> float:
    """A network's top-k score: the weighted sum of its tasks' best times, over that of the best times among the top k.

    Each task gives its weight, scores and times. A record that failed has an infinite time, and can be picked.
    """
    best = picked = 0.0
    for weight, scores, times in tasks:
        best += weight * times.min()
        picked += weight * min(picks(scores, times)[:k].min(), _FAILED_SLOWDOWN * times.min())
    return float(best / picked)
