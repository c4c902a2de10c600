"""A loaded `Dataset` as a source."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from costmodel.datasets.chunks import Featurized
from costmodel.datasets.dataset import Dataset
from costmodel.datasets.disk.store import Scope
from costmodel.datasets.kernels.registry import need_another_form
from costmodel.datasets.revisions import OTHER_REVISION, need_another_revision
from costmodel.datasets.rows import ChainedRows
from costmodel.datasets.sources.opening import open_source
from costmodel.datasets.sources.options import ReadOptions
from costmodel.datasets.sources.source import Outcome, Skip, Source
from costmodel.datasets.tasks import TaskId
from costmodel.features.sets import Features
from costmodel.formats.catalog import Definitions
from costmodel.hardware.description import Hardware
from costmodel.model.kinds import Kind
from costmodel.support.errors import CostModelError, log


class LoadedDataset(Source):
    """Records that have their features already. It can give some of their columns, and no others."""

    noun = "a loaded data set"
    options_used = ("tasks", "hardware")

    def __init__(self, data: Dataset, options: ReadOptions) -> None:
        super().__init__(repr(data), options)
        if options.hardware and not data.features.needs_hardware:
            data = on_machine(data, options.hardware)
        self.data = self._pooled(data) if options.same_machine else data

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return False

    @property
    def kind(self) -> Kind:
        return self.data.kind

    @property
    def hardware(self) -> Hardware | None:
        return self.data.hardware

    @property
    def stored_features(self) -> Features:
        return self.data.features

    @property
    def fixed_features(self) -> Features:
        return self.data.features

    def outcomes(self, skip: Skip = log.warning) -> Iterator[Outcome]:
        return outcomes_of(self.data)

    def batches(self, features: Features) -> Iterator[Featurized]:
        self.check_gives(features)
        yield Featurized(in_form_for(self.data, features).narrowed(features))

    def check(self) -> None:
        given = self.options.hardware
        if given is None:
            return
        machines = {task.hardware or self.data.hardware for task in self.data.present}
        if not all(machine and is_described_by(machine, given) for machine in machines):
            raise CostModelError(
                f"The features of {self.path} describe another machine than {given.name}. Leave `hardware` out, or "
                "give it to `load_dataset` with the logs."
            )

    def check_gives(self, features: Features) -> None:
        super().check_gives(features)
        if not self.data.features.holds(features):
            raise CostModelError(
                f"{self.path}: {what_is_lacking(self.data.features, features)}. Give the logs, or load them with "
                "these `features`."
            )

    def check_storable(self) -> None:
        raise CostModelError(f"A data set on disk is made from files, and {self.path} is loaded. Name its logs.")

    def _pooled(self, data: Dataset) -> Dataset:
        files = set(map(os.path.abspath, data.files))

        def pooled(task: TaskId) -> TaskId:
            scope: Scope = "file" if task.machine in files else "folder"
            return self.options.placed(task, task.machine, scope)

        return data.with_tasks(pooled)


def in_form_for(data: Dataset, features: Features) -> Dataset:
    """The data set as it is, or read again if these features need another form of its kernels or another revision."""
    if not data.features.holds(features):
        return data
    kernels = (data.kind.kernel_of(task.key) for task in data.present)
    if need_another_form(kernels, data.features, features):
        return _all_read_again(data, features)
    if need_another_revision((task.target for task in data.present), data.features, features):
        with suppress(CostModelError):
            return _all_read_again(data, features)
        log.warning(f"{data!r}: {OTHER_REVISION} Load the logs with `features=model.features`.")
    return data


def _all_read_again(data: Dataset, features: Features) -> Dataset:
    definitions = Definitions(data.task_files)
    records = data.records.copy()
    tables: list[Dataset] = []
    for number in np.unique(records["file"]).tolist():
        in_file = records["file"] == number
        table = _read_again(data.select(in_file), data.files[number], features, definitions)
        records["start"][in_file] = table.records["start"] + sum(len(earlier.rows) for earlier in tables)
        records["stores"][in_file] = table.records["stores"]
        tables.append(table)
    reasons = {place: why for table in tables for place, why in (table.reasons or {}).items()}
    rows = ChainedRows([table.rows for table in tables])
    return replace(data, features=features, rows=rows, records=records, reasons=reasons)


def _read_again(data: Dataset, path: str, features: Features, definitions: Definitions) -> Dataset:
    """The same records of one table or log, in the same order, with other features."""
    if os.path.isfile(path):
        task = data.present[0]
        options = ReadOptions(
            definitions, hardware=task.hardware or data.hardware, kernel=data.kind.kernel_of(task.key)
        )
        table = Dataset.join([chunk.data for chunk in open_source(path, options).batches(features)])
        positions = np.searchsorted(table.records["line"], data.records["line"])
        table = table.select(np.minimum(positions, len(table) - 1))
        has_the_same_times = np.array_equal(table.times, data.times, equal_nan=True)
        lost_its_features = data.usable.any() and not table.usable.any()  # as when nothing defines its workloads
        if has_the_same_times and not lost_its_features:
            return table
    raise CostModelError(
        f"{path}: this model learned from the kernel's graph and not from its source, so the table must be read again, "
        "but it is gone or has changed. Give the table's path in place of the data set."
    )


def outcomes_of(data: Dataset) -> Iterator[Outcome]:
    """The outcome of each record of a data set."""
    for task, file, line, seconds, error in data.records[["task", "file", "line", "time", "error"]].tolist():
        yield Outcome(data.tasks[task], data.files[file], line, seconds, error)


def on_machine(data: Dataset, hardware: Hardware) -> Dataset:
    """Records whose features do not depend on the machine, as measurements of this one."""
    data = data.with_tasks(lambda task: msgspec.structs.replace(task, hardware=hardware))
    return replace(data, hardware=hardware)


def is_described_by(featurised_for: Hardware, given: Hardware) -> bool:
    """Whether the features for one machine are those that the user's description would give."""
    return featurised_for.is_same_machine(given) and (not given.backend or given.backend == featurised_for.backend)


def what_is_lacking(stored: Features, needed: Features) -> str:
    """Say how the features of a data set fall short."""
    has_the_sets = set(needed.sets) <= set(stored.sets)
    difference = "with other options, other code or fewer columns" if has_the_sets else "instead"
    return (
        f"this needs the features {' + '.join(needed.sets)}, and the data set has {' + '.join(stored.sets)} "
        f"{difference}"
    )
