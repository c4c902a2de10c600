"""`costmodel rank` and `costmodel eval`."""

import os
from collections.abc import Iterator
from typing import Any, Unpack

from numpy.typing import ArrayLike

from costmodel.api.work_folders import read_work_folder
from costmodel.datasets.networks import weights_in
from costmodel.datasets.sources import Logs, Reading, Sources
from costmodel.features.sets import Features
from costmodel.files import PathLike, Paths, listed
from costmodel.model.model import Model, load_model
from costmodel.training import evaluation


def rank(model: PathLike | Model, logs: Logs = None, **reading: Unpack[Reading]) -> list[dict[str, Any]]:
    """A dict for each record, in input order: `file`, `line`, `task` (its workload key), `score` and `rank`.

    A higher score is faster, and rank 1 is the best of its task. An invalid schedule has the score None and ranks last.
    An ensemble adds `uncertainty`. Measured times play no part.

    >>> import costmodel
    >>> tasks = costmodel.unpack_demo("data")
    >>> rows = rank("x86", "data/test", tasks=tasks, hardware="epyc-zen3")
    >>> len(rows), sum(row["rank"] == 1 for row in rows)
    (512, 8)
    """
    return list(ranked(model, logs, **reading))


def ranked(model: PathLike | Model, logs: Logs = None, **reading: Unpack[Reading]) -> Iterator[dict[str, Any]]:
    """Yield the rows that `rank` returns, without holding them all."""
    sources, loaded = Sources(logs, read_work_folder, **reading), load_model(model)
    return evaluation.ranking(*evaluation.scored(loaded, sources.stream(loaded.features)))


def evaluate(
    model: PathLike | Model | ArrayLike, logs: Logs = None, *, network: Paths = None, **reading: Unpack[Reading]
) -> dict[str, Any]:
    """Judge a ranking against measured times: means over tasks, `by_task`, and the `skipped` tasks.

    `model` may also be anyone's scores, one for each record, with higher for faster. `network` names networks' task
    files, which add their weighted scores, as the test part of a split by network does. docs/train.md defines them all.

    >>> import costmodel
    >>> data = costmodel.load_dataset("data/test", tasks=costmodel.unpack_demo("data"), features="loop_block")
    >>> evaluate(-data.times, data)["pairwise"]
    1.0
    """
    networks = {str(path): weights_in(path) for path in listed(network)}
    reading["tasks"] = [*listed(reading.get("tasks")), *networks]
    sources = Sources(logs, read_work_folder, **reading)
    if not isinstance(model, str | os.PathLike | Model):
        data = sources.dataset(sources.features or Features(sets=("loop_block",)))
        return evaluation.judged(data, evaluation.given_scores(model, data), networks, set())
    data, members = evaluation.scored(loaded := load_model(model), sources.stream(loaded.features))
    return evaluation.judged(data, members.mean(1), networks, loaded.provenance.listed("task_digests"))
