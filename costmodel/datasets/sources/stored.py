"""A data set on disk as a source."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from costmodel.datasets.chunks import Featurized
from costmodel.datasets.dataset import Dataset
from costmodel.datasets.disk.store import DESCRIPTION_FILE, DatasetFolder, Entry, Stamp
from costmodel.datasets.revisions import OTHER_REVISION
from costmodel.datasets.sources.loaded import is_described_by, on_machine, outcomes_of, what_is_lacking
from costmodel.datasets.sources.opening import is_registered, open_source, register_source
from costmodel.datasets.sources.options import ReadOptions
from costmodel.datasets.sources.source import (
    FileFingerprint,
    Outcome,
    Skip,
    Source,
    batches_in_order,
    chunks_of_next_source,
)
from costmodel.features.sets import Features
from costmodel.formats import migrations
from costmodel.hardware.description import Hardware
from costmodel.model.kinds import Kind
from costmodel.support.errors import CostModelError, log

_RUN_AGAIN = "Run the same `costmodel dataset` command again."


class MissingColumnsError(CostModelError):
    """A data set lacks some columns, and they cannot be made from its logs."""


class UnreadableLogError(CostModelError):
    """A data set's log cannot be featurised again. The message is a clause that says why, and then the remedy."""


@register_source
class StoredDataset(Source):
    """A data set on disk. It stands for its logs, and makes from them whatever it lacks or has outdated."""

    noun = "a data set"
    options_used = ("tasks", "workloads", "hardware")
    is_derived = True

    def __init__(self, path: str, options: ReadOptions) -> None:
        """`path` is that of the description file."""
        self.store = DatasetFolder(Path(path).parent)
        super().__init__(str(self.store.folder), options)

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return path.name == DESCRIPTION_FILE

    @classmethod
    def file_for(cls, folder: Path) -> Path | None:
        description = folder / DESCRIPTION_FILE
        return description if description.is_file() else None

    @cached_property
    def entries(self) -> list[Entry]:
        """An entry for each log, in order."""
        self.store.description()  # refuses a later version
        entries = [self.store.entry(number) for number in self.store.numbers()]
        if not entries:
            raise CostModelError(f"{self.path}: this data set holds no logs. Add some with `costmodel dataset`.")
        return entries

    @property
    def kind(self) -> Kind:
        return self.entries[0].program_kind

    @property
    def stored_features(self) -> Features:
        return self.store.description().features

    def outcomes(self, skip: Skip = log.warning) -> Iterator[Outcome]:
        for number, entry in enumerate(self.entries):
            if number in self._changed_logs:
                yield from self._changed_logs[number].outcomes(skip)
                continue
            for data in self._parts(entry):
                yield from outcomes_of(data)

    def sample_targets(self) -> set[str]:
        return {target for entry in self.entries for shard in entry.shards for _, target in shard.tasks}

    def batches(self, features: Features) -> Iterator[Featurized]:
        logs = self._logs_to_featurise(features)
        if lacking := len(logs) - len(self._changed_logs):
            log.info(
                f"{self.path}: the features of {lacking} logs are made afresh, since it lacks those that are needed. "
                f"To keep them, run `costmodel dataset` on it with --set {self._sets_with(features)}."
            )
        served = (entry for number, entry in enumerate(self.entries) if number not in logs)
        if any(entry.is_of_another_revision(features) for entry in served):
            log.warning(f"{self.path}: {OTHER_REVISION} Keep the logs at hand, and give their --tasks.")
        fresh = batches_in_order(list(logs.values()), features)
        for number, entry in enumerate(self.entries):
            if number in logs:
                yield from chunks_of_next_source(fresh)
            else:
                yield from (Featurized(data.narrowed(features)) for data in self._parts(entry))
        next(fresh, None)  # lets it stop its workers

    def check(self) -> None:
        """Say where reading the data set is not as reading its logs would be. Logs that are gone do not count."""
        if self.options.hardware:
            self._check_hardware(self.options.hardware)
        for fault in self._faults():
            if self.options.strict:
                raise CostModelError(f"{self.path}: {fault}")
            log.warning(f"{self.path}: {fault}")
        if any(entry.columns_were_corrected for entry in self.entries):
            log.warning(f"{self.path}: some of its columns have been corrected since it was made. {_RUN_AGAIN}")

    def check_gives(self, features: Features) -> None:
        super().check_gives(features)
        self._logs_to_featurise(features)

    def check_storable(self) -> None:
        raise CostModelError(f"{self.path}: this is a data set, and not a log. Name it with -o, to update it.")

    def fingerprints(self) -> list[FileFingerprint]:
        fingerprints = []
        for number, entry in enumerate(self.entries):
            if number in self._changed_logs:
                fingerprints += self._changed_logs[number].fingerprints()
                continue
            machines = [self.options.hardware, entry.given, *(shard.hardware for shard in entry.shards)]
            depends_on = (entry.workloads, machines)
            fingerprints.append(FileFingerprint(self.store.located(entry), entry.stamp.sha256, depends_on))
        return fingerprints

    def _parts(self, entry: Entry) -> Iterator[Dataset]:
        """A log's stored records, with all their columns."""
        named = self.options.hardware or entry.given
        for data in self.store.parts(entry):
            if named and not entry.features.needs_hardware:
                data = on_machine(data, named)
            yield data.with_tasks(partial(self.options.placed, path=data.files[0], scope=entry.scope))

    def _logs_to_featurise(self, features: Features) -> dict[int, Source]:
        """By their entries' positions, the logs whose entries lack some of these columns, or have wrong ones."""
        logs = {}
        for number, entry in enumerate(self.entries):
            if number in self._changed_logs:
                logs[number] = self._changed_logs[number]
                continue
            has_columns = entry.holds(features)
            has_wrong_machine = features.needs_hardware and entry.machine_was_corrected
            if has_columns and not (has_wrong_machine or entry.is_of_another_revision(features)):
                continue
            try:
                logs[number] = self._log_of(entry)
            except UnreadableLogError as error:
                if not has_columns:
                    raise MissingColumnsError(
                        f"{self.path}: {what_is_lacking(entry.features, features)}. They cannot be made from its "
                        f"logs, since {error} To keep them, run `costmodel dataset` on it with --set "
                        f"{self._sets_with(features)}."
                    ) from error
        return logs

    @cached_property
    def _changes(self) -> dict[int, str]:
        """By their entries' positions, what has changed of the logs since they were featurised."""
        changes = {number: self._change_of(entry) for number, entry in enumerate(self.entries)}
        return {number: change for number, change in changes.items() if change}

    @cached_property
    def _changed_logs(self) -> dict[int, Source]:
        """The logs that are read in place of their entries, which have become wrong or incomplete.

        If one cannot be featurised, its entry still serves where the log has only grown, since its records are right.
        """
        logs = {}
        for number, change in self._changes.items():
            entry = self.entries[number]
            path = self.store.located(entry)
            try:
                logs[number] = self._log_of(entry)
            except UnreadableLogError as error:
                has_only_grown = os.path.getsize(path) > entry.stamp.size and entry.stamp.begins(path)
                if not has_only_grown:
                    raise CostModelError(
                        f"{self.path}: {change} has changed since it was featurised, and {error} Or run the same "
                        "`costmodel dataset` command again."
                    ) from error
        return logs

    def _change_of(self, entry: Entry) -> str | None:
        """What has changed: the log, the description beside it, or a workload that this call's files define."""
        path = self.store.located(entry)
        if not os.path.isfile(path):
            return None
        if Stamp.of(path, entry.stamp).sha256 != entry.stamp.sha256:
            return f"the log {path}"
        described = entry.described if entry.features.needs_hardware and not entry.given else None
        gives_workloads = "workloads" in self.options.given
        if described is None and not gives_workloads:
            return None
        with suppress(CostModelError):  # what can no longer be read says nothing against the entry
            source = reopened(entry, path, self.options)
            if described and source.hardware and not is_described_by(described, source.hardware):
                return f"the machine's description for {path}"
            digests = source.digests(entry.keys) if gives_workloads else {}
            if any(digest not in (None, entry.workloads.get(key)) for key, digest in digests.items()):
                return f"a workload of {path}"
        return None

    def _log_of(self, entry: Entry) -> Source:
        source = reopened(entry, self.store.located(entry), self.options)
        check_defined(entry, source)
        return source

    def _sets_with(self, features: Features) -> str:
        return ",".join(dict.fromkeys([*self.stored_features.sets, *features.sets]))

    def _check_hardware(self, given: Hardware) -> None:
        for entry in self.entries:
            if not entry.features.needs_hardware:
                continue
            for machine in {shard.hardware for shard in entry.shards if shard.records}:
                if machine is None or not is_described_by(migrations.corrected_hardware(machine), given):
                    raise CostModelError(
                        f"{self.path}: its features of {entry.path} describe another machine than --hardware does. "
                        "Leave that out, or give it to `costmodel dataset`."
                    )

    def _faults(self) -> Iterator[str]:
        if not self.store.description().complete:
            yield f"its last update did not finish. {_RUN_AGAIN}"
        if self._changes:
            first, *others = self._changes.values()
            subject = f"{first} and {len(others)} more have" if others else f"{first} has"
            left_out = ", and the new records are left out" if len(self._changed_logs) < len(self._changes) else ""
            yield f"{subject} changed since it was featurised{left_out}. {_RUN_AGAIN}"
        try:
            for entry in self.entries:
                if entry.machine_was_corrected:
                    self._log_of(entry)
        except UnreadableLogError as error:
            yield f"the description of its machine has been corrected, and its features cannot be, since {error}"
        problems = [entry.problem for entry in self.entries if entry.problem]
        if problems:
            yield f"lines of {len(problems)} logs were left out. The first: {problems[0]}"


def reopened(entry: Entry, path: str, options: ReadOptions) -> Source:
    """Open an entry's log. The machine and the kernel that it was given stay, unless the options name others."""
    if not os.path.isfile(path):
        raise UnreadableLogError(f"the log {path} is gone. Restore it.")
    if entry.format and not is_registered(entry.format):
        raise UnreadableLogError(f"nothing defines {entry.format}, the format of {path}. Give the same --plugins.")
    remembered = entry.given and migrations.corrected_hardware(entry.given)
    options = replace(options, hardware=options.hardware or remembered, kernel=options.kernel or entry.kernel)
    return open_source(path, options)


def check_defined(entry: Entry, source: Source) -> None:
    """Refuse to featurise an entry's log again if a definition that it had is not at hand."""
    for name, digest in source.digests(entry.keys).items():
        if digest is None and entry.workloads.get(name):
            raise UnreadableLogError(
                f"nothing defines the workload of {source.path} ({name[:200]}). Give the same --tasks, --workloads "
                "and --plugins as before."
            )
