"""Tables of operators' timings, as sources."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from costmodel.blocks.fields import Launch
from costmodel.blocks.operators.shapes import OperatorShape, store_names, task_key
from costmodel.blocks.operators.tables import CONFIGURATIONS, operator_tables
from costmodel.datasets.chunks import RECORDS_PER_CHUNK, Featurized
from costmodel.datasets.dataset import Dataset
from costmodel.datasets.kernels.protocol import ConfigRows
from costmodel.datasets.problems import HOST_BOUND_REASON
from costmodel.datasets.sources.configurations import (
    chosen_records,
    measured_ms,
    named_gpu,
    packed_rows,
    tasks_on,
    timed_records,
    timed_schedule,
)
from costmodel.datasets.sources.source import Outcome, RecordDescription, Skip, Source, TimedSchedule, store_features
from costmodel.features.blocks.tiles import block_machine
from costmodel.features.sets import Features
from costmodel.formats.tables.operators import OperatorRows, OperatorTimings, is_operator_table, read_operators
from costmodel.hardware.description import Hardware
from costmodel.hardware.gpus import completed, gpu_of_table, hardware_beside
from costmodel.model.kinds import OPERATORS, Kind
from costmodel.model.kinds.operators import HOST_BOUND
from costmodel.model.operators import featurize_operators
from costmodel.support.errors import CostModelError, log

_NEGLIGIBLE_BYTES = 2**20
_NEGLIGIBLE_FLOPS = 1e7
_FEWEST_NEGLIGIBLE_ROWS = 5
_LONGEST_LAUNCH_MS = 0.01
"""No GPU takes longer than this to run a kernel that does next to nothing."""
_HOST_BOUND_FACTOR = 2.0


class _IndexedRows(NamedTuple):
    """A table's rows as records, in the order of their lines."""

    timings: list[OperatorTimings]
    keys: list[str]
    """Two tasks for each of the `timings`: its own, and that of its host-bound rows."""
    records: np.ndarray
    position: np.ndarray
    """Each record's row within its part of the `timings`."""

    @classmethod
    def of(cls, table: OperatorRows) -> "_IndexedRows":
        timings = table.timings
        keys: list[str] = []
        parts = []
        for part in timings:
            records = timed_records(part.lines, part.ms)
            records["task"] = len(keys)
            if not table.is_device_timed:
                records["task"] += _is_host_bound(part)
            key = task_key(part.name, part.dtype)
            keys += [key, key + HOST_BOUND]
            parts.append(records)
        joined = np.concatenate(parts)
        positions = np.concatenate([np.arange(len(records)) for records in parts])
        order = np.argsort(joined["line"], kind="stable")
        return cls(timings, keys, joined[order], positions[order])

    @property
    def part(self) -> np.ndarray:
        """Each record's number into `timings`."""
        return self.records["task"] // 2

    def shape(self, number: int) -> OperatorShape:
        """The operator of one record."""
        part = self.timings[self.records["task"][number] // 2]
        return OperatorShape(part.name, tuple(part.shapes[self.position[number]].tolist()), part.dtype)


def _is_host_bound(part: OperatorTimings) -> np.ndarray:
    """Which rows show the host's time for a call more than the GPU's.

    A table that was timed around single calls from Python gives itself away: even its smallest shapes take longer than
    their launches can. Its rows count only from twice that time on.
    """
    none = np.zeros(len(part.lines), bool)
    if part.ms is None:
        return none
    operator = part.operator()
    launch = Launch(*operator_tables(operator, len(part.lines)).launch[:, ::CONFIGURATIONS])
    is_negligible = (launch.compulsory_bytes < _NEGLIGIBLE_BYTES) & (operator.flops < _NEGLIGIBLE_FLOPS)
    is_negligible &= np.isfinite(part.ms)
    if is_negligible.sum() < _FEWEST_NEGLIGIBLE_ROWS:
        return none
    host_ms = np.median(part.ms[is_negligible])
    if host_ms <= _LONGEST_LAUNCH_MS * launch.kernels[is_negligible].min():
        return none
    return part.ms < _HOST_BOUND_FACTOR * host_ms


class OperatorTable(Source):
    """A table of operators' shapes on one GPU, with their times. A task is one operator in one type."""

    noun = "a table of operators' timings"
    suffixes = (".csv", ".tsv")
    options_used = ("hardware", "kernel")
    scope = "file"
    is_incidental = True

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return is_operator_table(path)

    @property
    def kind(self) -> Kind:
        return OPERATORS

    @cached_property
    def hardware(self) -> Hardware:
        """The GPU. It is an error if nothing names it."""
        if self.options.hardware:
            return completed(self.options.hardware, kernels="the operators of a table")
        if self._is_of_cpu and not hardware_beside(self.path).is_file():
            raise CostModelError(
                f"{self.path}: this table was timed on a CPU, and the models of operators are of GPUs. Time it on a "
                "GPU, or to rehearse, give --hardware with any GPU."
            )
        return gpu_of_table(self.path, self._table.devices)

    def outcomes(self, skip: Skip = log.warning) -> Iterator[Outcome]:
        rows = self._rows
        tasks = [self.options.placed(task, self.path, self.scope) for task in tasks_on(rows.keys, named_gpu(self))]
        for task, line, seconds, error in rows.records[["task", "line", "time", "error"]].tolist():
            yield Outcome(tasks[task], self.path, line, seconds, error)

    def batches(self, features: Features) -> Iterator[Featurized]:
        self._report_doubts()
        for start in range(0, len(self._rows.records), RECORDS_PER_CHUNK):
            yield Featurized(self.placed(self._dataset(slice(start, start + RECORDS_PER_CHUNK), features)))

    def shapes(self) -> dict[int, dict[str, int]]:
        rows = self._rows
        return {line: rows.shape(number).columns for number, line in enumerate(rows.records["line"].tolist())}

    def schedules_at(self, lines: Sequence[int]) -> list[TimedSchedule]:
        """The operators on these lines, or with none the one that took longest."""
        self._report_doubts()
        rows = self._rows
        times = rows.records["time"]
        if not lines and not np.isnan(times).all():
            lines = [rows.records["line"][np.nanargmax(times)]]
        found = []
        for number in chosen_records(self.path, rows.records, lines):
            record = rows.records[number]
            if self.kind.is_host_bound(rows.keys[record["task"]]):
                log.warning(f"{self.path}:{record['line']}: this is among the shortest rows, and {HOST_BOUND_REASON}.")
            found.append(timed_schedule(record, rows.shape(number)))
        return found

    def describe_record(self, line: int, features: Features) -> RecordDescription:
        self._report_doubts()
        [number] = chosen_records(self.path, self._rows.records, [line])
        shape = self._rows.shape(number)
        tables = operator_tables(shape.operator)
        [values], [mask] = featurize_operators(features, block_machine(self.hardware), tables)
        return {
            "file": self.path,
            "line": line,
            "workload_key": shape.key,
            "time_ms": measured_ms(self._rows.records[number]),
            "over_limits": [],
            "knobs": shape.columns,
            "nest": str(shape),
            "python": None,
            "te": None,
            "stores": store_features(store_names(tables), values[mask].tolist(), features),
        }

    def digests(self, keys: Iterable[str]) -> dict[str, str | None]:
        """Outside the file, its path or the user may say which operator it times."""
        return {"operators": ", ".join(sorted({part.name for part in self._table.timings}))}

    @cached_property
    def _table(self) -> OperatorRows:
        named = self.options.kernel
        if not (named is None or isinstance(named, str)):
            raise CostModelError(f"{self.path}: this is {self.noun}. Name its operator, and not a block program.")
        return read_operators(self.path, named)

    @cached_property
    def _rows(self) -> _IndexedRows:
        return _IndexedRows.of(self._table)

    @property
    def _is_of_cpu(self) -> bool:
        return "cpu" in map(str.lower, self._table.devices)

    def _report_doubts(self) -> None:
        """Say what could make these rows other than what they are taken for."""
        if self._is_of_cpu:
            log.warning(f"{self.path}: this table was timed on a CPU, so it says nothing of {self.hardware.name}.")
        if not self._table.unread:
            return
        message = (
            f"{self.path}: nothing is known of the column {', '.join(map(repr, self._table.unread))[:200]}, so it is "
            "not read. If it changes what was timed, these rows will mislead; if not, start its name with note_."
        )
        if self.options.strict:
            raise CostModelError(message)
        log.warning(message)

    def _dataset(self, window: slice, features: Features) -> Dataset:
        """Featurise some consecutive rows."""
        rows = self._rows
        records = rows.records[window].copy()
        machine = block_machine(self.hardware)
        values: list[np.ndarray] = []
        for number in np.unique(rows.part[window]).tolist():
            in_part = rows.part[window] == number
            positions = rows.position[window][in_part]
            tables = operator_tables(rows.timings[number].operator(positions), len(positions))
            featurised = ConfigRows(*featurize_operators(features, machine, tables), [None] * len(positions))
            packed = packed_rows(self.path, records[in_part], featurised, features, first_row=sum(map(len, values)))
            records[in_part] = packed.records
            values.append(packed.values)
        tasks = tasks_on(rows.keys, self.hardware)
        return Dataset(features, np.concatenate(values), records, [self.path], tasks, self.hardware, kind=self.kind)
