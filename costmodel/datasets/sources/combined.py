"""All the sources that one call names."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Unpack

import msgspec

from costmodel.datasets.dataset import Dataset
from costmodel.datasets.problems import reported
from costmodel.datasets.rows import resident_bytes
from costmodel.datasets.sources.loaded import LoadedDataset
from costmodel.datasets.sources.opening import open_sources, paths_listed_in
from costmodel.datasets.sources.options import FormatOption, Reading, ReadOptions
from costmodel.datasets.sources.records import RecordsInMemory
from costmodel.datasets.sources.source import Source, batches_in_order
from costmodel.datasets.sources.stored import MissingColumnsError
from costmodel.features.sets import Features
from costmodel.formats.log import Record
from costmodel.hardware.origin import Origin
from costmodel.model.kinds import Kind
from costmodel.support.errors import CostModelError, log
from costmodel.support.files import Paths, listed
from costmodel.support.plugins import load_plugins

Logs = Paths | Iterable[Record] | Dataset
"""Files and folders of any format, records, or a loaded data set."""

IN_MEMORY = "<records>"
"""The `file` of records that are given as objects. Their `line` is their position, counted from 1."""

_WARNING_BYTES = 2 << 30


class Sources:
    """The sources of one call, in order."""

    def __init__(self, sources: Sequence[Source], options: ReadOptions) -> None:
        self.sources = sources
        self.options = options

    @classmethod
    def find(cls, logs: Logs, ray: str | None = None, **reading: Unpack[Reading]) -> "Sources":
        """Open what a call names, without checking that the sources suit each other and the options."""
        load_plugins(reading.get("plugins"))
        options = ReadOptions.of(ray, **reading)
        given = listed(logs)
        sources: list[Source] = []
        if given and all(isinstance(each, Dataset) for each in given):
            sources += [LoadedDataset(data, options) for data in given]
            given = []
        elif given and all(isinstance(each, Record) for each in given):
            sources.append(_of_records(given, options))
            given = []
        for each in given:
            if not isinstance(each, str | os.PathLike):
                raise CostModelError(f"{each!r:.80} is not a path. Give the logs as paths alone.")
        for listing in listed(reading.get("lists")):
            given += paths_listed_in(listing)
        sources += open_sources(given, options)
        if not sources:
            raise CostModelError(
                "No logs were given. Name log files or folders, or a file that lists them with --list."
            )
        return cls(sources, options)

    @classmethod
    def open(cls, logs: Logs, **reading: Unpack[Reading]) -> "Sources":
        """Open what a call names, which must be of one kind, and must have a use for every option that is given."""
        sources = cls.find(logs, **reading)
        sources.check_one_kind()
        sources.check_options()
        return sources

    @property
    def kind(self) -> Kind:
        """The kind of program that the records are of."""
        return self.sources[0].kind

    @property
    def stored_features(self) -> Features | None:
        """The features of the first source that has some already."""
        stored = (source.stored_features for source in self.sources)
        return next((features for features in stored if features is not None), None)

    @property
    def fixed_features(self) -> Features | None:
        """The features of the first source that can give no others."""
        fixed = (source.fixed_features for source in self.sources)
        return next((features for features in fixed if features is not None), None)

    def use(self, option: FormatOption) -> bool:
        """Whether some source has a use for an option."""
        return any(option in source.options_used for source in self.sources)

    def only(self, rule: str) -> Source:
        """The one source. If there are more, the error states this `rule`."""
        if len(self.sources) != 1:
            raise CostModelError(f"{rule}, and {len(self.sources)} were given. Name one log file.")
        return self.sources[0]

    def check_one_kind(self) -> None:
        """Refuse sources of different kinds of program, since their features differ."""
        first = self.sources[0]
        for other in self.sources:
            if other.kind.name != first.kind.name:
                raise CostModelError(
                    f"{first.path} is {first.noun}, of {first.kind.name}, and {other.path} is {other.noun}, of "
                    f"{other.kind.name}. Their features differ. Give one kind."
                )

    def check_options(self) -> None:
        """Refuse an option that no source has a use for, and let each source check itself."""
        first = self.sources[0]
        for option in self.options.given:
            if not self.use(option):
                raise CostModelError(f"{first.path}: this is {first.noun}, which takes no --{option}. Leave that out.")
        for source in self.sources:
            source.check()

    def check_give(self, features: Features) -> None:
        """Refuse features that some source cannot give."""
        for source in self.sources:
            source.check_gives(features)

    def columns_at_hand(self, features: Features) -> Features:
        """These features, with only those columns of `analytic` that a data set among the sources stores.

        If that has too few for the analytic model, the rest is made from its logs, or else left out with a warning.
        """
        stored = self.stored_features
        if stored is None or stored.holds(features):
            return features.at_revision_of(stored)
        fewer = features.changed(columns=stored.columns, revision=stored.revision)
        if not stored.holds(fewer):
            return features
        if fewer.holds(features.modelled()) or self.fixed_features:
            return fewer
        try:
            self.check_give(features)
        except MissingColumnsError as error:
            log.warning(f"{error} Until then, only the columns that it has are read.")
            return fewer
        return features

    def stream(self, features: Features) -> Iterator[Dataset]:
        """The records with these features, in order, as data sets of bounded size."""
        self.check_give(features)
        return (chunk.data for chunk in reported(batches_in_order(self.sources, features), self.options.strict))

    def dataset(self, features: Features) -> Dataset:
        """All the records at once. The features of logs are then in memory, while those of data sets stay on disk."""
        parts = []
        size = 0
        for data in self.stream(features):
            parts.append(data)
            earlier_size = size
            size += resident_bytes(data.rows)
            if earlier_size <= _WARNING_BYTES < size:
                log.warning("These logs' features fill over 2 GiB of memory. `costmodel dataset` keeps them on disk.")
        data = Dataset.join(parts)
        return replace(data, task_files=self.options.task_files or data.task_files)


def _of_records(records: Sequence[Record], options: ReadOptions) -> Source:
    numbered = [msgspec.structs.replace(record, line=line) for line, record in enumerate(records, 1)]
    return RecordsInMemory(IN_MEMORY, replace(options, same_machine=True), numbered, Origin("", options.hardware))
