"""How the logs, data sets and work folders that a call names become features."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from costmodel.cluster import Cluster
from costmodel.datasets.logs.lowering import Piece, Run
from costmodel.datasets.logs.paths import Paths, find_logs, is_dataset, is_work_folder, listed
from costmodel.datasets.logs.pieces import lower_logs, read_pieces
from costmodel.errors import CostModelError, log
from costmodel.files import PathLike
from costmodel.formats.catalog import Definitions
from costmodel.formats.log import Record
from costmodel.hardware.description import Hardware
from costmodel.hardware.machines import load_hardware
from costmodel.hardware.origin import Origin
from costmodel.progress import progress
from costmodel.workers import in_order

if TYPE_CHECKING:
    from costmodel.datasets.dataset import Dataset
    from costmodel.datasets.logs.featurizing import Featurized
    from costmodel.features.sets import Features

_MUCH_BYTES = 2 << 30
_AT_ONCE = 8192
IN_MEMORY = "<records>"
"""The `file` of records that are given as objects. Their `line` is their position, counted from 1."""


Logs = Paths | Iterable[Record]


class Reading(TypedDict, total=False):
    """The keyword arguments of every function that reads logs, named as the command line's options are."""

    tasks: Any
    """Task pickles, or `Task`s and `Graph`s."""
    workloads: Paths
    lists: Paths
    hardware: PathLike | Hardware | None
    same_machine: bool
    strict: bool


class LogReader:
    """Featurises logs here, or on the cluster at `ray`; or else MetaSchedule's work folders.

    Making one starts lowering the logs in worker processes, so do it before anything that imports JAX. A caller that
    will not ask for the `analytic` features can save time with `physics=False`.
    """

    def __init__(
        self, paths: Sequence[str], definitions: Definitions, physics: bool, strict: bool, ray: str | None = None
    ) -> None:
        self.paths, self.definitions, self.physics, self.strict = paths, definitions, physics, strict
        self.work_folders = [Path(path).parent for path in paths if is_work_folder(path)]
        if 0 < len(self.work_folders) < len(paths):
            other = next(path for path in paths if not is_work_folder(path))
            raise CostModelError(
                f"{self.work_folders[0]} is a MetaSchedule work folder, and {other} is not part of one. Their features "
                "differ, so give only Ansor logs, or only work folders or their database_tuning_record.json."
            )
        self._cluster = Cluster(ray) if ray else None
        self._lowered = lower_logs([] if self.work_folders or ray else paths, definitions, physics)

    def featurized(self, features: "Features", origin: Callable[[str], Origin]) -> Iterator["Featurized"]:
        """Each log's stretches, in order. It can be read once. Work folders have TVM's features, not these."""
        with progress("featurising") as report:
            done = 0
            for stretch in self._featurized(features, origin):
                report(done := done + stretch.last, len(self.paths), "logs")
                yield stretch

    def _featurized(self, features: "Features", origin: Callable[[str], Origin]) -> Iterator["Featurized"]:
        from costmodel.datasets.logs.featurizing import Featurized, Featurizer

        if self.work_folders:
            from costmodel.tvm.meta_schedule.datasets import read_work_folder

            return (Featurized(read_work_folder(folder, self.strict)) for folder in self.work_folders)
        if self._cluster:
            start = self._cluster.caller(Featurizer(features, self.definitions.portable()))
            pieces = (piece for path in self.paths for piece in read_pieces(path, self.physics))
            return in_order(lambda piece: start(piece, origin(piece.path)), pieces, 2 * self._cluster.size)
        featurizer = Featurizer(features, self.definitions)
        return (featurizer.stretch(stretch, origin(stretch.parts[0].path)) for stretch in self._lowered)


class Sources:
    """All that one call reads. Making one starts a `LogReader`, so do it before anything that imports JAX."""

    def __init__(self, logs: Logs, physics: bool = True, **reading: Unpack[Reading]) -> None:
        for name in reading.keys() - Reading.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {name!r}")
        given = listed(logs)
        self.records = given if given and all(isinstance(each, Record) for each in given) else []
        self.paths = [] if self.records else find_logs(given, reading.get("lists"))
        self.same_machine, self.strict = reading.get("same_machine", False), reading.get("strict", False)
        hardware = reading.get("hardware")
        self.hardware = None if hardware is None else load_hardware(hardware)
        definitions = Definitions(listed(reading.get("tasks")), listed(reading.get("workloads")))
        self._reader = LogReader(
            [path for path in self.paths if not is_dataset(path)], definitions, physics, self.strict
        )

    def stream(self, features: "Features") -> Iterator["Dataset"]:
        """Data sets of bounded size, in input order. It can be read once."""
        from costmodel.datasets.disk.store import DatasetFolder
        from costmodel.datasets.logs.problems import reported

        if self.records:
            yield from (stretch.data for stretch in reported(self._of_records(features), self.strict))
            return
        stretches = self._reader.featurized(features, lambda path: Origin.of(path, self.hardware))
        stretches = reported(stretches, self.strict, any(map(is_dataset, self.paths)))
        for path in self.paths:
            if is_dataset(path):
                store = DatasetFolder(Path(path).parent)
                store.check(self.hardware, self.strict)
                own = store.description().features
                yield from store.stream(own if own.needs_tvm else features, self.same_machine)
                continue
            for stretch in stretches:
                yield stretch.data if self.same_machine else stretch.data.on(os.path.dirname(os.path.abspath(path)))
                if stretch.last:
                    break
        next(stretches, None)  # its end may hold an error

    def _of_records(self, features: "Features") -> Iterator["Featurized"]:
        from costmodel.datasets.logs.featurizing import Featurizer

        featurizer, origin = Featurizer(features, self._reader.definitions), Origin("", self.hardware)
        for start in range(0, len(self.records), _AT_ONCE):
            lines = [(n, each.to_json()) for n, each in enumerate(self.records[start : start + _AT_ONCE], start + 1)]
            yield featurizer(Piece(IN_MEMORY, physics=self._reader.physics, run=Run(lines)), origin)

    def dataset(self, features: "Features") -> "Dataset":
        """All at once. The features of logs are then in memory; those of data sets stay on disk."""
        from costmodel.datasets.dataset import Dataset

        parts, size = [], 0
        for data in self.stream(features):
            parts.append(data)
            if size <= _MUCH_BYTES < (size := size + data.resident_bytes):
                log.warning("These logs' features fill over 2 GiB of memory. `costmodel dataset` keeps them on disk.")
        return Dataset.join(parts)
