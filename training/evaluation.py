"""Scoring records, ranking them, and judging scores against measured times."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from costmodel.datasets.dataset import Dataset
from costmodel.datasets.networks import Networks
from costmodel.datasets.problems import report_unusable
from costmodel.datasets.tasks import TaskId
from costmodel.features.core.compiling import while_compiling
from costmodel.graph.workloads.keys import canonical
from costmodel.hardware.description import Hardware
from costmodel.model.model import Model
from costmodel.model.provenance import machine_kind, task_digest
from costmodel.support.errors import CostModelError, log
from costmodel.training import metrics

_ROWS_AT_ONCE = 8192
_NETWORK_TOP_K = (1, 5)
_TLP_TOP_K = (1, 5, 10, 20)


class NamedModel(NamedTuple):
    """A model, and the shipped name or the path by which it was given. One that was given as an object has none."""

    name: str | None
    model: Model


class ScoredRecords(NamedTuple):
    """Records, whose features may have been dropped, and what some models make of them."""

    data: Dataset
    members: np.ndarray
    """`[record, member]`: each score of an ensemble; NaN for an invalid record, and past a model's last member."""
    times: dict[str, np.ndarray]
    """Each record's `Model.times`."""
    models: Mapping[str, NamedModel]
    """The model for a "cpu" and for a "gpu". It is empty if the scores are someone else's."""

    @property
    def scores(self) -> np.ndarray:
        is_given = ~np.isnan(self.members)
        is_given[:, 0] = True  # so that an invalid record's score is NaN
        return self.members.mean(1, where=is_given)

    def model_name(self, task: TaskId) -> str | None:
        """The name of the model that scored a task."""
        return _model_for(task, self.models).name if self.models else None

    def hardware_name(self, task: TaskId) -> str | None:
        """The name of a task's machine. If nothing names it, features that need one are those of a generic machine."""
        if task.hardware:
            return task.hardware.name
        return f"generic-{machine_kind(task.target)}" if self.data.features.needs_hardware else None


class RankedRecord(TypedDict):
    """One row of `rank`."""

    file: str
    line: int
    task: str
    score: float | None
    rank: int
    uncertainty: NotRequired[float | None]
    predicted_ms: NotRequired[float | None]
    low_ms: NotRequired[float | None]
    high_ms: NotRequired[float | None]
    reason: NotRequired[str | None]
    shape: NotRequired[dict[str, int] | None]
    model: str | None
    hardware: str | None


class _WeightedTask(NamedTuple):
    """How often a network runs a task, and the scores and times of the task's records."""

    weight: float
    scores: np.ndarray
    times: np.ndarray


def scored(models: Mapping[str, NamedModel], chunks: Iterable[Dataset]) -> ScoredRecords:
    """Score each record with the model for its kind of machine, "cpu" or "gpu", and keep none of the features."""
    usual = models["cpu"].model
    most_members = max(named.model.design.network.members for named in models.values())
    parts = []
    members = []
    times = []
    for data in _compiling_network(usual, iter(chunks)):
        own_members = np.full((len(data), most_members), np.nan, np.float32)
        own_times = usual.times(np.zeros(len(data)))
        for model, hardware, kernel, mask in _groups(models, data):
            scores = metrics.member_scores(model, data if mask.all() else data.select(mask))
            own_members[mask, : scores.shape[1]] = scores
            for name, ms in model.times(scores.mean(1), hardware, kernel).items():
                own_times[name][mask] = ms
        parts.append(data.without_rows())
        members.append(own_members)
        times.append(own_times)
    joined_times = {name: np.concatenate([each[name] for each in times]) for name in times[0]}
    return ScoredRecords(Dataset.join(parts), np.concatenate(members), joined_times, models)


def _compiling_network(model: Model, chunks: Iterator[Dataset]) -> Iterator[Dataset]:
    """The same chunks. The model's network is traced and compiled while XLA compiles the features of the first."""

    def score_one_store() -> None:
        if not model.design.parts:  # a researcher's code runs only on the caller's thread
            model.score_rows(np.zeros((1, 1, len(model.features.names)), np.float32), np.ones((1, 1), bool))

    with while_compiling(score_one_store):
        first = list(itertools.islice(chunks, 1))
    return itertools.chain(first, chunks)


def _model_for(task: TaskId, models: Mapping[str, NamedModel]) -> NamedModel:
    return models[machine_kind(task.target) or "cpu"]


def _groups(
    models: Mapping[str, NamedModel], data: Dataset
) -> Iterator[tuple[Model, Hardware | None, str, np.ndarray]]:
    """Divide records by the model that scores them, their machine and their kernel. Each group is a mask of them."""
    groups: dict[tuple[Model, Hardware | None, str], list[int]] = defaultdict(list)
    for number in np.unique(data.records["task"]).tolist():
        task = data.tasks[number]
        model = _model_for(task, models).model
        model.provenance.check(machine_kind(task.target))
        groups[model, task.hardware, data.kind.kernel_of(task.key)].append(number)
    for (model, hardware, kernel), tasks in groups.items():
        yield model, hardware, kernel, np.isin(data.records["task"], tasks)


def with_given_scores(data: Dataset, scores: ArrayLike) -> ScoredRecords:
    """Records with someone's own scores, checked. None and NaN rank last."""
    try:
        array = np.asarray(scores, float)
    except (TypeError, ValueError) as error:
        raise CostModelError(f"{scores!r:.60} is neither a model nor an array of scores. Give one of them.") from error
    if array.shape != (len(data),):
        raise CostModelError(
            f"The scores have the shape {array.shape}, and there are {len(data)} records. Give one score for each "
            "record, in order, failed ones included."
        )
    unscored = int((np.isnan(array) & data.usable).sum())
    if unscored:
        log.warning(f"{unscored} measured records have a score of NaN, and rank last.")
    return ScoredRecords(data, array[:, None], times={}, models={})


def ranking(result: ScoredRecords) -> Iterator[RankedRecord]:
    """A row for each record, in order."""
    data = result.data.with_tasks(lambda task: replace(task, key=result.data.kind.workload_key(task.key)))
    result = result._replace(data=data)
    columns = {name: data.records[name] for name in ("file", "line", "task")} | _score_columns(result) | result.times
    names = [{"model": result.model_name(task), "hardware": result.hardware_name(task)} for task in data.tasks]
    for start in range(0, len(data), _ROWS_AT_ONCE):
        lists = [_with_none_for_nan(column[start : start + _ROWS_AT_ONCE]) for column in columns.values()]
        for values in zip(*lists):
            row = dict(zip(columns, values))
            task = row["task"]
            row["file"] = data.files[row["file"]]
            row["task"] = data.tasks[task].key
            if data.reasons is not None:
                row["reason"] = data.reasons.get((row["file"], row["line"]))
            row.update(names[task])
            yield cast(RankedRecord, row)


def _score_columns(result: ScoredRecords) -> dict[str, np.ndarray]:
    """Each record's `score`, its `rank` within its task, and for an ensemble its `uncertainty`."""
    scores = result.scores
    ranks = np.zeros(len(scores), int)
    spreads = np.zeros(len(scores), np.float32)
    for _, records in result.data.by_task():
        best_first = records[np.argsort(-scores[records], kind="stable")]
        ranks[best_first] = np.arange(1, len(records) + 1)
        members = result.members[records]
        ensemble_size = np.isfinite(members).any(0).sum()  # of this task's model; 0 if no record is valid
        members = members[:, : max(ensemble_size, 1)]
        offsets = np.nan_to_num(members).sum(0) / max(np.isfinite(scores[records]).sum(), 1)
        spreads[records] = (members - offsets).std(1)  # a rank loss leaves each member any offset in each task
    columns = {"score": scores, "rank": ranks}
    if result.members.shape[1] > 1:
        columns["uncertainty"] = spreads
    return columns


def _with_none_for_nan(array: np.ndarray) -> list[Any]:
    return np.where(np.isnan(array), np.array(None), array).tolist()


def judged(result: ScoredRecords, networks: Networks) -> dict[str, Any]:
    """What `evaluate` returns. `networks` are those that the user named."""
    data = result.data
    scores = result.scores
    report_unusable(data)
    figures = metrics.summarise(data, scores)
    if data.kind.ranks_records:
        for reason, count in Counter(task["reason"] for task in figures["skipped"]).items():
            log.warning(f"{count} tasks skipped: {reason}.")
        _warn_of_seen_tasks(result)
    figures["model"] = _joined(map(result.model_name, data.present))
    figures["hardware"] = _joined(map(result.hardware_name, data.present))
    if networks:
        figures |= weighted_scores(data, scores, networks)
    elif data.networks:
        try:
            figures |= weighted_scores(data, scores, data.networks, skip=True)
        except CostModelError as error:
            log.warning(f"There are no weighted scores. {error}")
    return figures


def _joined(names: Iterable[str | None]) -> str | None:
    return ", ".join(name for name in dict.fromkeys(names) if name) or None


def _warn_of_seen_tasks(result: ScoredRecords) -> None:
    tasks = {task_digest(task.key, task.target) for task in result.data.present}
    trained = {digest for _, model in result.models.values() for digest in model.provenance.listed("task_digests")}
    if tasks & trained:
        log.warning(
            f"The model was trained on {len(tasks & trained)} of these {len(tasks)} tasks, so its figures are better "
            "than on new ones."
        )


def weighted_scores(data: Dataset, scores: np.ndarray, networks: Networks, skip: bool = False) -> dict[str, Any]:
    """Each of the `networks`' top-k scores; `tenset`, their mean; and `tlp`, the ratio of sums over all of them.

    A record that failed can be picked, and counts against the model. With `skip`, a network that has no measured task
    is left out, and is no error.
    """
    tried = metrics.tried_tasks(data, scores)
    by_network: dict[str, dict[str, Any]] = {}
    pooled: list[_WeightedTask] = []
    pooled_tasks: set[TaskId] = set()
    for name, given in networks.items():
        weights: dict[str, float] = defaultdict(float)
        for key, weight in given.items():
            weights[canonical(key)] += weight
        own = {
            data.tasks[number]: _WeightedTask(weights[canonical(data.tasks[number].key)], own_scores, times)
            for number, own_scores, times in tried
            if canonical(data.tasks[number].key) in weights
        }
        if not (own or skip):
            raise CostModelError(
                f"{name}: none of this network's tasks has measured records in these logs. Give its logs."
            )
        measured = {canonical(task.key) for task in own}
        missing = sorted(key for key in given if canonical(key) not in measured)
        if missing:
            log.warning(
                f"{name}: {len(missing)} of its {len(given)} tasks have no measured records here, and are left out."
            )
        if own:
            by_network[name] = {**_top_k(list(own.values()), _NETWORK_TOP_K), "tasks": len(own), "missing": missing}
            pooled += own.values()
            pooled_tasks.update(own)
    if len({task.machine for task in pooled_tasks}) != 1:
        raise CostModelError(
            f"{', '.join(networks)}: this network's logs lie in several folders. Give one machine's, or --same-machine."
        )
    all_missing = sorted({key for figures in by_network.values() for key in figures["missing"]})
    return {
        "networks": by_network,
        "network": {**_top_k(pooled, _NETWORK_TOP_K), "tasks": len(pooled_tasks), "missing": all_missing},
        "tenset": {f"top{k}": float(np.mean([own[f"top{k}"] for own in by_network.values()])) for k in _NETWORK_TOP_K},
        "tlp": _top_k(pooled, _TLP_TOP_K),
    }


def _top_k(tasks: Sequence[_WeightedTask], counts: Iterable[int]) -> dict[str, float]:
    return {f"top{k}": metrics.network_score(tasks, k) for k in counts}
