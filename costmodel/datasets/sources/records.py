"""Sources of Ansor's records: logs, and records in memory."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self, cast

from msgspec.structs import replace

from costmodel.datasets.chunks import RECORDS_PER_CHUNK, Featurized
from costmodel.datasets.disk.store import Stamp
from costmodel.datasets.logs.featurizing import Featurizer, featurize_schedules
from costmodel.datasets.logs.lowering import Piece
from costmodel.datasets.logs.pieces import lower_logs, read_pieces
from costmodel.datasets.sources.options import ReadOptions
from costmodel.datasets.sources.source import (
    AnySchedule,
    FileFingerprint,
    Outcome,
    RecordDescription,
    Skip,
    Source,
    TimedSchedule,
    no_record_on,
    store_features,
)
from costmodel.datasets.tasks import TaskId
from costmodel.features.sets import Features
from costmodel.formats.log import Record, is_ansor_log, lines_of, parse_record, read_log
from costmodel.hardware.description import Hardware
from costmodel.hardware.machines import generic_hardware
from costmodel.hardware.origin import Origin
from costmodel.hardware.target import Target
from costmodel.lowering.lower import nest_of
from costmodel.lowering.tabulation.limits import exceeded
from costmodel.model.kinds import LOOP_NESTS, Kind
from costmodel.schedule.sketch import Schedule
from costmodel.support.cluster import Cluster
from costmodel.support.errors import CostModelError, log
from costmodel.support.progress import progress
from costmodel.support.workers import Pending, in_order


class RecordSource(Source):
    """A source whose records are the steps of loop nests' schedules."""

    @abstractmethod
    def records(self, skip: Skip) -> Iterator[Record]:
        """The records, each with its `line`."""

    @property
    def kind(self) -> Kind:
        return LOOP_NESTS

    @cached_property
    def origin(self) -> Origin:
        """What the user and the file's place say about the machine."""
        return Origin.of(self.path, self.options.hardware)

    @property
    def hardware(self) -> Hardware | None:
        return self.origin.hardware

    def outcomes(self, skip: Skip = log.warning) -> Iterator[Outcome]:
        tasks: dict[tuple[str, Target], TaskId] = {}
        for record in self.records(skip):
            task = tasks.get((record.key, record.target))
            if task is None:
                task = TaskId(record.key, record.target.text, "", self.origin.machine(record.target))
                task = tasks[record.key, record.target] = self.options.placed(task, self.path, self.scope)
            yield Outcome(task, self.path, record.line, record.time, record.error)

    def schedules_at(self, lines: Sequence[int]) -> list[TimedSchedule]:
        records = [self.record_at(line) for line in lines] or [self._fastest()]
        return [TimedSchedule(record.line, self._schedule_of(record), _seconds(record)) for record in records]

    def machine_for(self, schedule: AnySchedule) -> Hardware:
        target = cast(Schedule, schedule).sketch.target
        machine = self.origin.machine(target)
        if machine is None:
            log.warning(
                f"{self.path}: nothing names the machine of this log, so a generic one is assumed. Give --hardware."
            )
        return machine or generic_hardware(target)

    def describe_record(self, line: int, features: Features) -> RecordDescription:
        record = self.record_at(line)
        schedule = self._schedule_of(record)
        nest = nest_of(schedule)
        data = featurize_schedules(features, [schedule], [record.time], self.origin.machine(record.target))
        rows = data.padded()[0][0].tolist()
        if features.by_step:
            names = [f"step {number}" for number in range(len(data.rows))]
        else:
            stages = dict.fromkeys(lowered for lowered, _ in nest.stores())
            names = [tensor.name for lowered in stages for tensor in lowered.stage.op.outputs]
        return {
            "file": self.path,
            "line": line,
            "workload_key": record.key,
            "time_ms": None if math.isnan(record.time) else record.time * 1e3,
            "over_limits": exceeded(nest, record.target),
            "knobs": {knob.name: value for knob, value in zip(schedule.sketch.knobs, schedule.knobs)},
            "nest": str(schedule),
            "python": schedule.python(),
            "te": schedule.python("te"),
            "stores": store_features(names, rows, features),
        }

    def digests(self, keys: Iterable[str]) -> dict[str, str | None]:
        catalog = self.options.definitions.catalog()
        return {key: catalog.digest(key) for key in keys}

    def record_at(self, line: int) -> Record:
        """The record on one line."""
        for record in self.records(skip=lambda _: None):
            if record.line == line:
                return record
        raise no_record_on(self.path, line)

    def _fastest(self) -> Record:
        timed = [record for record in self.records(log.warning) if record.time > 0]
        if not timed:
            raise CostModelError(f"{self.path}: holds no measured record, so none is the best. Choose one with --line.")
        tasks = len({record.key for record in timed})
        if tasks > 1:
            log.info(
                f"{self.path} holds {tasks} tasks; this is its fastest record. `costmodel show` gives each task's."
            )
        return min(timed, key=lambda record: record.time)

    def _schedule_of(self, record: Record) -> Schedule:
        try:
            schedule = self.options.definitions.catalog().schedule(record)
            nest_of(schedule)  # lowering finds faults that the steps alone do not show
        except CostModelError as error:
            raise CostModelError(f"{self.path}:{record.line}: {error}") from error
        return schedule


def _seconds(record: Record) -> float | None:
    if record.error:
        return math.inf
    return None if math.isnan(record.time) else record.time


class AnsorLog(RecordSource):
    """A log of TVM's auto-scheduler, with one JSON record a line."""

    noun = "an Ansor log"
    suffixes = (".json", ".log", ".jsonl")
    options_used = ("tasks", "workloads", "hardware", "ray")

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return is_ansor_log(path)

    def records(self, skip: Skip) -> Iterator[Record]:
        return read_log(self.path, self.options.strict, skip)

    def record_at(self, line: int) -> Record:
        text = next((text for number, text in lines_of(self.path) if number == line), None)
        if text is None:
            raise no_record_on(self.path, line)
        try:
            return parse_record(text, line)
        except CostModelError as error:
            raise CostModelError(f"{self.path}:{line}: {error}.") from error

    def batches(self, features: Features) -> Iterator[Featurized]:
        return self.batches_of([self], features)

    @classmethod
    def batches_of(cls, sources: Sequence[Self], features: Features) -> Iterator[Featurized]:
        """Logs are lowered side by side, by local workers or on a Ray cluster."""
        logs = {source.path: source for source in sources}
        options = sources[0].options
        if options.ray:
            chunks = _featurized_on_cluster(sources, features, options.ray)
        else:
            featurizer = Featurizer(features, options.definitions, len(sources))
            runs = lower_logs([source.path for source in sources], options.definitions, featurizer.needs)
            chunks = (featurizer.of_run(run, logs[run.pieces[0].path].origin) for run in runs)
        with progress("featurising") as report:
            done = 0
            for chunk in chunks:
                if chunk.last:
                    done += 1
                report(done, len(sources), "logs")
                yield chunk._replace(data=logs[chunk.data.files[0]].placed(chunk.data))

    def fingerprints(self) -> list[FileFingerprint]:
        machines = [self.origin.hardware, *self.origin.saved]
        return [FileFingerprint(self.path, Stamp.of(self.path).sha256, ({}, machines))]


def _featurized_on_cluster(logs: Sequence[AnsorLog], features: Features, address: str) -> Iterator[Featurized]:
    cluster = Cluster(address)
    featurizer = Featurizer(features, logs[0].options.definitions.portable(), len(logs))
    call = cluster.caller(featurizer)
    origins = {source.path: source.origin for source in logs}

    def start(piece: Piece) -> Pending[Featurized]:
        return call(piece, origins[piece.path])

    pieces = (piece for source in logs for piece in read_pieces(source.path, featurizer.needs))
    return in_order(start, pieces, 2 * cluster.size)


class RecordsInMemory(RecordSource):
    """Records that are given as objects. They count as measurements of one machine."""

    noun = "a list of records"
    options_used = ("tasks", "workloads", "hardware")

    def __init__(self, path: str, options: ReadOptions, records: Sequence[Record], origin: Origin) -> None:
        super().__init__(path, options)
        self._records = records
        self.origin = origin

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return False

    def records(self, skip: Skip) -> Iterator[Record]:
        return iter(self._records)

    def batches(self, features: Features) -> Iterator[Featurized]:
        featurizer = Featurizer(features, self.options.definitions)
        for start in range(0, len(self._records), RECORDS_PER_CHUNK):
            records = self._records[start : start + RECORDS_PER_CHUNK]
            chunk = featurizer.of_records(self.path, records, self.origin)
            yield chunk._replace(data=self.placed(chunk.data))

    def digests(self, keys: Iterable[str]) -> dict[str, str | None]:
        """The code that made the records may change, so they count among the definitions."""
        digest = hashlib.sha256()
        for record in self._records:
            digest.update(f"{record.line} {replace(record, timestamp=0).to_json()}".encode())
        workloads = super().digests(dict.fromkeys(record.key for record in self._records))
        return workloads | {"records": digest.hexdigest()[:16]}

    def check_storable(self) -> None:
        raise CostModelError("A data set on disk is made from files. Save these records with `write_log` first.")
