"""Making training data: random schedules, measured, in TenSet's folder layout."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from costmodel.api.collect_cluster import collect_on
from costmodel.api.jobs import Packing, Sources, plan, runner_for, tasks_listed
from costmodel.cluster import Cluster
from costmodel.errors import CostModelError, log
from costmodel.files import PathLike
from costmodel.formats.tasks import Task
from costmodel.graph.graph import Graph
from costmodel.hardware import Hardware, Target
from costmodel.measure import Runner
from costmodel.search.collection import Collected, fill, keep_tasks, machine_folder
from costmodel.search.rules import Rule


def collect(
    tasks: Sources,
    output: PathLike,
    count: int = 64,
    *,
    hardware: Hardware | PathLike | None = None,
    target: Target | str | None = None,
    packing: Packing | None = None,
    runner: Runner | str = "c",
    rules: Sequence[Rule] = (),
    seed: int = 0,
    ray: str | None = None,
) -> list[Collected]:
    """Bring each task's log in `output/measure_records/<machine>/` up to `count` measured random schedules.

    `tasks` are graphs or task files. What the logs already hold is kept and not measured again. Task files are copied
    to `network_info/`, and the machine's description goes to `hardware/<machine>.toml`. On the Ray cluster at `ray`,
    the tasks are shared out among its machines, each with a folder of its own.
    """
    if count < 0:
        raise CostModelError(f"Cannot collect {count} schedules a task. Give a count of 0 or more.")
    sources, root = tasks_listed(tasks), Path(output)
    jobs, machine = plan(sources, hardware, target, packing)
    cluster = Cluster(ray) if ray else None
    timer = runner if cluster else runner_for(runner, machine)  # a mistake shows before anything is written
    for source in sources:
        if not isinstance(source, Graph | Task):
            keep_tasks(Path(source), root)
    if cluster:
        planner = partial(plan, sources, hardware, target, packing)
        return collect_on(cluster, planner, runner, root, count, partial(fill, rules=rules, seed=seed))
    with machine_folder(root, machine) as folder:
        results = []
        for number, job in enumerate(jobs, 1):
            results.append(
                result := fill(job.graph, job.target, folder, count, runner_for(timer, machine), rules, seed)
            )
            log.info("[%d/%d] %s: %d records, %d new", number, len(jobs), result.key, result.records, result.added)
        return results
