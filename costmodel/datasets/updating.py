"""Making a data set on disk, and bringing it up to date with its logs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypedDict

import msgspec

from costmodel.datasets.disk.shards import DamagedError, Shard
from costmodel.datasets.disk.store import DatasetFolder, Entry, Stamp
from costmodel.datasets.problems import reported
from costmodel.datasets.sources.combined import Sources
from costmodel.datasets.sources.options import ReadOptions
from costmodel.datasets.sources.source import Source, batches_in_order
from costmodel.datasets.sources.stored import UnreadableLogError, check_defined, reopened
from costmodel.features.sets import Features
from costmodel.support.errors import CostModelError


class UpdateSummary(TypedDict):
    """What a data set holds after an update, and how many logs the update `featurised` and `removed`."""

    sets: list[str]
    logs: int
    records: int
    bytes: int
    featurised: int
    removed: int


class _DueLog(NamedTuple):
    """A log that must be featurised, and the number of its entry."""

    number: int
    source: Source
    stamp: Stamp


class Update:
    """One update of a data set. Making one finds what is out of date, and changes nothing. Use it inside `claimed`.

    The logs are those `named` and, unless they are to be pruned, those that the data set has. One that is gone keeps
    its features. The options' machine and kernel are for the named logs, or for all if none is named; the others keep
    what they were given.
    """

    def __init__(
        self, store: DatasetFolder, named: Sequence[Source], features: Features, options: ReadOptions, prune: bool
    ) -> None:
        self.store = store
        self.features = features
        self.entries: dict[int, Entry] = {}
        self.due: list[_DueLog] = []
        self.removed: list[int] = []
        self._amended: dict[int, Entry] = {}
        self._reopened: list[Source] = []

        damaged = []
        for number in store.numbers():
            try:
                self.entries[number] = store.entry(number)
            except CostModelError:
                damaged.append(number)
        unnamed = self._consider_named(named, damaged, options)
        if prune:
            self.removed = [*unnamed, *damaged]
            return
        if damaged:
            raise CostModelError(
                f"{store.folder}: {len(damaged)} of its entries are damaged, so their logs are unknown. "
                "Name all its logs, and add --prune."
            )
        if named:
            self._check_kind(named[0], unnamed)
            options = replace(options, hardware=None, kernel=None)
        for number in unnamed:
            self._consider_known(number, store.located(self.entries[number]), options)
        if self._reopened and not named:
            Sources(self._reopened, options).check_options()

    def run(self, strict: bool) -> UpdateSummary:
        """Featurise and store the logs that are `due`. Each is safe as soon as its last chunk is written."""
        store = self.store
        for due in self.due:
            due.source.check_gives(self.features)
        chunks = batches_in_order([due.source for due in self.due], self.features)
        chunks = reported(chunks, strict, has_records=self._keeps_records())
        store.describe(self.features, complete=not self.due)
        store.sweep(self.entries.values())
        for number, entry in self._amended.items():
            store.put(number, entry)

        due_logs = iter(self.due)
        shards: list[Shard] = []
        problems: list[str] = []
        for chunk in chunks:
            shards.append(Shard.write(store.shards, chunk.data))
            problems += [problem.text for problem in chunk.problems[:1]]
            if chunk.last:
                self._commit(next(due_logs), shards, problems[0] if problems else "")
                shards = []
                problems = []

        for number in self.removed:
            store.remove(number)
            self.entries.pop(number, None)
        store.sweep(self.entries.values())
        store.describe(self.features, complete=True)
        return self._summary()

    def _consider_named(self, named: Sequence[Source], damaged: list[int], options: ReadOptions) -> list[int]:
        """Match each named log with its entry, or give it a number, reusing the `damaged` ones.

        Returns the entries of the logs that are not named.
        """
        paths = {number: self.store.located(entry) for number, entry in self.entries.items()}
        by_path = {os.path.realpath(path): number for number, path in paths.items()}
        gone = {self.entries[n].stamp.sha256: n for n, path in paths.items() if not os.path.isfile(path)}
        last_number = max([*self.entries, *damaged], default=-1)
        for source in named:
            number = by_path.get(os.path.realpath(source.path))
            if number is not None:
                self._consider_known(number, source.path, options)
                paths.pop(number, None)
                continue
            stamp = Stamp.of(source.path)
            if stamp.sha256 in gone:  # it has moved
                number = gone.pop(stamp.sha256)
                del paths[number]
                self._schedule(number, reopened(self.entries[number], source.path, options), stamp)
            elif damaged:
                self.due.append(_DueLog(damaged.pop(0), source, stamp))
            else:
                last_number += 1
                self.due.append(_DueLog(last_number, source, stamp))
        return list(paths)

    def _consider_known(self, number: int, path: str, options: ReadOptions) -> None:
        """Find out whether a log that has an entry is up to date."""
        entry = self.entries[number]
        try:
            source = reopened(entry, path, options)
        except UnreadableLogError as error:
            is_other_machine = self.features.needs_hardware and options.hardware not in (None, entry.given)
            has_changed = os.path.isfile(path) and Stamp.of(path, entry.stamp).sha256 != entry.stamp.sha256
            if is_other_machine or has_changed or not self._serves(entry):
                raise CostModelError(
                    f"{self.store.folder}: some features cannot be made again, since {error} Or name the other logs, "
                    "and add --prune."
                ) from error
            return
        self._reopened.append(source)
        stamp = Stamp.of(path, entry.stamp)
        if stamp.sha256 != entry.stamp.sha256 or not self._is_current(entry, source):
            self._schedule(number, source, stamp)
        elif stamp != entry.stamp or source.options.hardware != entry.given:
            self._amended[number] = msgspec.structs.replace(entry, stamp=stamp, given=source.options.hardware)

    def _schedule(self, number: int, source: Source, stamp: Stamp) -> None:
        """Plan to featurise again a log that has an entry."""
        try:
            check_defined(self.entries[number], source)
        except UnreadableLogError as error:
            raise CostModelError(f"{source.path}: it must be featurised again, but {error}") from error
        self.due.append(_DueLog(number, source, stamp))

    def _is_current(self, entry: Entry, source: Source) -> bool:
        """Whether an unchanged log would get the features that its entry has. A definition that is absent may be."""
        for name, digest in source.digests(entry.keys).items():
            if digest is not None and digest != entry.workloads.get(name):
                return False
        if self.features.needs_hardware and source.hardware != entry.described:
            return False
        if entry.machine_was_corrected or entry.columns_were_corrected:
            return False
        has_the_same_parts = set(self.features.parts) <= set(entry.features.parts)
        return has_the_same_parts and self._serves(entry)

    def _serves(self, entry: Entry) -> bool:
        """Whether an entry has the columns, in shards that can be read."""
        with suppress(DamagedError):
            return entry.holds(self.features) and bool(self.store.parts(entry))
        return False

    def _check_kind(self, source: Source, kept: Sequence[int]) -> None:
        for number in kept:
            kind = self.entries[number].program_kind
            if kind.name != source.kind.name:
                raise CostModelError(
                    f"{self.store.folder} holds {kind.name}, and {source.path} holds {source.kind.name}. Their "
                    "features differ. Give each kind a data set of its own."
                )

    def _keeps_records(self) -> bool:
        """Whether some records that have features stay as they are."""
        replaced = {*self.removed, *(due.number for due in self.due)}
        kept = [entry for number, entry in self.entries.items() if number not in replaced]
        return any(shard.rows for entry in kept for shard in entry.shards)

    def _commit(self, due: _DueLog, shards: list[Shard], problem: str) -> None:
        source = due.source
        kernel = source.options.kernel
        entry = Entry(
            path=os.path.abspath(source.path),
            relative=os.path.relpath(source.path, self.store.folder.resolve()),
            stamp=due.stamp,
            features=self.features,
            feature_versions=self.features.versions,
            given=source.options.hardware,
            described=source.hardware,
            workloads=source.digests(dict.fromkeys(key for shard in shards for key, _ in shard.tasks)),
            problem=problem,
            shards=shards,
            kind=source.kind.name.name,
            scope=source.scope,
            format=type(source).__name__,
            kernel=kernel if kernel is None or isinstance(kernel, str) else kernel.name,
        )
        self.store.put(due.number, entry)
        self.entries[due.number] = entry

    def _summary(self) -> UpdateSummary:
        shards = [shard for entry in self.entries.values() for shard in entry.shards]
        paths = [path for shard in shards for path in shard.paths(self.store.shards)]
        return {
            "sets": list(self.features.sets),
            "logs": len(self.entries),
            "records": sum(shard.records for shard in shards),
            "bytes": sum(path.stat().st_size for path in paths),
            "featurised": len(self.due),
            "removed": len(self.removed),
        }


def stored_features(store: DatasetFolder, logs_are_named: bool) -> Features | None:
    """The features that a data set has. If its description is damaged, an entry still knows them."""
    try:
        description = store.description()
    except DamagedError:
        return next((store.entry(number).features for number in store.numbers()), None)
    if not (description.complete or logs_are_named):
        raise CostModelError(f"{store.folder}: its last update did not finish. Name the same logs as that one did.")
    return description.features
