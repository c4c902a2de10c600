"""`costmodel rank` and `costmodel eval`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from costmodel.api.work_folders import read_work_folder
from costmodel.datasets.dataset import Dataset
from costmodel.datasets.logs.paths import Paths, listed
from costmodel.datasets.logs.problems import report_unusable
from costmodel.datasets.logs.sources import Logs, Reading, Sources
from costmodel.errors import log
from costmodel.files import PathLike
from costmodel.formats.tasks import read_tasks
from costmodel.model.model import Model, load_model
from costmodel.model.provenance import kind_of, task_digest
from costmodel.training import metrics
from costmodel.training.evaluation import judge_network
from costmodel.training.metrics import member_scores

_ROWS = 8192


def _scored(model: PathLike | Model, sources: Sources) -> tuple[Model, Dataset, np.ndarray]:
    """The model; the records, without their features; and each member's scores."""
    loaded, parts, scores = load_model(model), [], []
    for data in sources.stream(loaded.features):
        for kind in {kind_of(task.target) for task in data.tasks}:
            loaded.provenance.check(kind)
        scores.append(member_scores(loaded, data))
        parts.append(replace(data, rows=np.zeros((0, 0), np.float32)))
    return loaded, Dataset.join(parts), np.concatenate(scores)


def rank(model: PathLike | Model, logs: Logs = None, **reading: Unpack[Reading]) -> list[dict[str, Any]]:
    """A dict for each record, in input order: `file`, `line`, `task` (its workload key), `score` and `rank`.

    A higher score is faster, and rank 1 is the best of its task. An invalid schedule has the score None and ranks last.
    An ensemble adds `uncertainty`. Measured times play no part.
    """
    return list(ranked(model, logs, **reading))


def ranked(model: PathLike | Model, logs: Logs = None, **reading: Unpack[Reading]) -> Iterator[dict[str, Any]]:
    """`rank`'s rows, a few at a time."""
    _, data, members = _scored(model, Sources(logs, read_work_folder, **reading))
    scores, places, spread = members.mean(1), np.zeros(len(data), int), np.zeros(len(data), np.float32)
    for _, own in data.by_task():
        places[own[np.argsort(-scores[own], kind="stable")]] = np.arange(1, len(own) + 1)
        offsets = np.nan_to_num(members[own]).sum(0) / max(np.isfinite(scores[own]).sum(), 1)
        spread[own] = (members[own] - offsets).std(1)  # a rank loss leaves each member an arbitrary offset in each task
    for some in (slice(start, start + _ROWS) for start in range(0, len(data), _ROWS)):
        records = data.records[some]
        columns: dict[str, list[Any]] = {
            "file": [data.files[file] for file in records["file"].tolist()],
            "line": records["line"].tolist(),
            "task": [data.tasks[task].key for task in records["task"].tolist()],
            "score": _numbers(scores[some]),
            "rank": places[some].tolist(),
        }
        if members.shape[1] > 1:
            columns["uncertainty"] = _numbers(spread[some])
        yield from (dict(zip(columns, row)) for row in zip(*columns.values()))


def _numbers(values: np.ndarray) -> list[float | None]:
    return [None if value != value else value for value in values.tolist()]


def evaluate(
    model: PathLike | Model, logs: Logs = None, *, network: Paths = None, **reading: Unpack[Reading]
) -> dict[str, Any]:
    """Judge a model's ranking against measured times: means over tasks, `by_task`, and the `skipped` tasks.

    `network`, a network's task file, adds TenSet's weighted score for the top 1 and top 5. It also defines its tasks.
    With several, `network` is the score over them all, and `networks` has each one's.
    """
    networks = {str(path): read_tasks(path) for path in listed(network)}
    reading["tasks"] = [*listed(reading.get("tasks")), *networks]
    loaded, data, members = _scored(model, Sources(logs, read_work_folder, **reading))
    report_unusable(data)
    result = metrics.summarise(data, members.mean(1))
    if result["skipped"]:
        log.warning(
            f"{len(result['skipped'])} tasks skipped: under {metrics.MIN_RECORDS} measured records, or equal times."
        )
    trained, judged = (
        loaded.provenance.listed("task_digests"),
        {task_digest(task.key, task.target) for task in data.tasks},
    )
    if seen := len(judged & trained):
        log.warning(
            f"The model was trained on {seen} of these {len(judged)} tasks, so its figures are better than on new ones."
        )
    if networks:
        scores = members.mean(1)
        result["networks"] = {path: judge_network(path, tasks, data, scores) for path, tasks in networks.items()}
        for path, found in result["networks"].items():
            if missing := len(found["missing"]):
                total = missing + found["tasks"]
                log.warning(f"{path}: {missing} of its {total} tasks have no measured records here, and are left out.")
        every = [task for tasks in networks.values() for task in tasks]
        result["network"] = judge_network(", ".join(networks), every, data, scores)
    return result
