"""`costmodel rank` and `costmodel eval`."""

from collections.abc import Iterator
from typing import Any, Unpack

from costmodel.api.work_folders import read_work_folder
from costmodel.datasets.logs.paths import Paths, listed
from costmodel.datasets.sources import Logs, Reading, Sources
from costmodel.files import PathLike
from costmodel.formats.tasks import read_tasks
from costmodel.model.model import Model, load_model
from costmodel.training import evaluation


def rank(model: PathLike | Model, logs: Logs = None, **reading: Unpack[Reading]) -> list[dict[str, Any]]:
    """A dict for each record, in input order: `file`, `line`, `task` (its workload key), `score` and `rank`.

    A higher score is faster, and rank 1 is the best of its task. An invalid schedule has the score None and ranks last.
    An ensemble adds `uncertainty`. Measured times play no part.
    """
    return list(ranked(model, logs, **reading))


def ranked(model: PathLike | Model, logs: Logs = None, **reading: Unpack[Reading]) -> Iterator[dict[str, Any]]:
    """`rank`'s rows, a few at a time."""
    sources, loaded = Sources(logs, read_work_folder, **reading), load_model(model)
    return evaluation.ranking(*evaluation.scored(loaded, sources.stream(loaded.features)))


def evaluate(
    model: PathLike | Model, logs: Logs = None, *, network: Paths = None, **reading: Unpack[Reading]
) -> dict[str, Any]:
    """Judge a model's ranking against measured times: means over tasks, `by_task`, and the `skipped` tasks.

    `network`, a network's task file, adds TenSet's weighted score for the top 1 and top 5. It also defines its tasks.
    With several, `network` is the score over them all, and `networks` has each one's.
    """
    networks = {str(path): read_tasks(path) for path in listed(network)}
    reading["tasks"] = [*listed(reading.get("tasks")), *networks]
    sources, loaded = Sources(logs, read_work_folder, **reading), load_model(model)
    data, members = evaluation.scored(loaded, sources.stream(loaded.features))
    return evaluation.judged(data, members.mean(1), networks, loaded.provenance.listed("task_digests"))
