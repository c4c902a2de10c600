"""From a log's workload key to its graph."""

from collections.abc import Iterable

from costmodel.errors import CostModelError
from costmodel.files import PathLike
from costmodel.formats.log import Record
from costmodel.formats.tasks import Task, read_tasks
from costmodel.graph.graph import Graph
from costmodel.graph.workloads import load_workloads, workload_of_key
from costmodel.schedule.sketch import Schedule, Sketch
from costmodel.schedule.steps import open_knobs


class UnknownWorkloadError(CostModelError):
    """Nothing defines a workload key."""


class Catalog:
    """The graphs of some task files, of the workloads that some Python files register, and of the library."""

    def __init__(self, tasks: Iterable[PathLike | Task | Graph] = (), workloads: Iterable[PathLike] = ()) -> None:
        self._known: dict[str, Task | Graph] = {}
        for source in tasks:
            for each in [source] if isinstance(source, Task | Graph) else read_tasks(source):
                self._known.setdefault(_canonical(each.key), each)
        for path in workloads:
            load_workloads(path)

    def graph(self, key: str) -> Graph:
        name = _canonical(key)
        if name not in self._known:
            graph = workload_of_key(key)
            if graph is None:
                raise UnknownWorkloadError(
                    f"nothing defines the workload {key[:200]}. Give the task pickle that holds it with --tasks, "
                    "or a Python file that registers it with --workloads."
                )
            self._known[name] = graph
        found = self._known[name]
        return found.graph if isinstance(found, Task) else found

    def schedule(self, record: Record) -> Schedule:
        """A record's schedule; its sketch has every split length and unroll depth open."""
        steps, knobs = open_knobs(record.steps)
        return Schedule(Sketch(self.graph(record.key), record.target, steps), tuple(knobs))


def _canonical(key: str) -> str:
    return key.replace(" ", "")
