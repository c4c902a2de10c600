"""A data set on disk: a description, an entry for each log, and the entries' shards.

A log's shards are written before its entry, and each file whole. So a crash leaves every log either as it was or new.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from costmodel.datasets.dataset import Dataset
from costmodel.datasets.disk.shards import Shard, damaged
from costmodel.datasets.kernels.registry import need_another_form
from costmodel.datasets.revisions import need_another_revision
from costmodel.features.analytic.columns import REVISION
from costmodel.features.sets import Features
from costmodel.formats import migrations
from costmodel.hardware.description import Hardware
from costmodel.model.kinds import KINDS, Kind
from costmodel.schedule.program import KindName
from costmodel.support import files
from costmodel.support.errors import CostModelError
from costmodel.support.outputs import resumable

VERSION = 2
DESCRIPTION_FILE = "costmodel-dataset.json"
"""The file that marks a folder as a data set."""

Scope = Literal["folder", "file"]
"""Within what the times of one workload on one target may be compared."""

_Stored = TypeVar("_Stored")
_READ_BYTES = 1 << 20
_SWEPT = ("shards/*.rows.npy", "shards/*.records.npy", ".*.partial", "shards/.*.partial", "logs/.*.partial")


class Description(msgspec.Struct):
    """The contents of a data set's description file. `complete` is false from the start of an update to its end."""

    version: int
    features: Features
    complete: bool


class Stamp(msgspec.Struct, frozen=True):
    """What identifies a log's contents."""

    size: int
    modified: int
    sha256: str

    @classmethod
    def of(cls, path: str, earlier: "Stamp | None" = None) -> "Stamp":
        """A file's stamp. The file is read only if its size or its time differs from the `earlier` stamp's."""
        try:
            status = os.stat(path)
            if earlier and earlier.size == status.st_size and earlier.modified == status.st_mtime_ns:
                return earlier
            with open(path, "rb") as file:
                return cls(status.st_size, status.st_mtime_ns, hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise CostModelError(f"{path}: cannot read it ({error.strerror}). Check the path.") from error

    def begins(self, path: str) -> bool:
        """Whether a file still starts with the contents that have this stamp."""
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            for start in range(0, self.size, _READ_BYTES):
                digest.update(file.read(min(_READ_BYTES, self.size - start)))
        return digest.hexdigest() == self.sha256


class Entry(msgspec.Struct, frozen=True):
    """One log, or a file of any other format, and all that its features depend on."""

    path: str
    relative: str
    """The path that leads to the log from the data set."""
    stamp: Stamp
    features: Features
    feature_versions: dict[str, int]
    given: Hardware | None
    """The machine that the user named."""
    described: Hardware | None
    """The machine that the user named, or else the one whose description lay beside the log."""
    workloads: dict[str, str | None]
    """The digests of the definitions that the log refers to."""
    problem: str
    """What is wrong with the first line that was left out, if any was."""
    shards: list[Shard]
    kind: str | None = None
    """The name of a member of `KindName`. It need only be given if the features do not tell the kind of program."""
    scope: Scope = "folder"
    format: str | None = None
    """The name of the class that read the log."""
    kernel: str | None = None
    """The kernel that the user named."""

    @property
    def program_kind(self) -> Kind:
        """The kind of program that its records are of."""
        stated = KindName.__members__.get(self.kind or "")
        return KINDS[self.features.kind or stated or KindName.LOOP_NESTS]

    @property
    def keys(self) -> list[str]:
        """Its workload keys."""
        return list(dict.fromkeys(key for shard in self.shards for key, _ in shard.tasks))

    @property
    def machine_was_corrected(self) -> bool:
        """Whether its features come from a shipped description whose numbers were wrong."""
        machines = {shard.hardware for shard in self.shards}
        return self.features.needs_hardware and any(each and migrations.was_corrected(each) for each in machines)

    @property
    def columns_were_corrected(self) -> bool:
        """Whether some of its columns would have other values today. They still serve, a little less well."""
        return self.features.revision < REVISION

    def is_of_another_revision(self, features: Features) -> bool:
        """Whether it has a GPU's records, in another revision of the columns than these."""
        targets = (target for shard in self.shards for _, target in shard.tasks)
        return need_another_revision(targets, self.features, features)

    def holds(self, features: Features) -> bool:
        """Whether it has all these columns, with the meaning that they have today."""
        if need_another_form(map(self.program_kind.kernel_of, self.keys), self.features, features):
            return False
        return self.features.holds(features) and features.versions.items() <= self.feature_versions.items()


class DatasetFolder:
    """Reads and writes the files of a data set."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards = folder / "shards"

    def description(self) -> Description:
        """Read the description file."""
        path = self.folder / DESCRIPTION_FILE
        version = _read(path, dict[str, Any], dict).get("version")
        if isinstance(version, int) and version > VERSION:
            raise CostModelError(
                f"{path}: format version {version}, but this release reads {VERSION}. Upgrade costmodel."
            )
        return _read(path, Description, migrations.current_description)

    def describe(self, features: Features, complete: bool) -> None:
        """Write the description file."""
        _write(self.folder / DESCRIPTION_FILE, Description(VERSION, features, complete))

    def numbers(self) -> list[int]:
        """The entries' numbers, in the order in which their logs were added."""
        stems = (path.stem for path in (self.folder / "logs").glob("*.entry"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def entry(self, number: int) -> Entry:
        """Read an entry."""
        return _read(self._entry_path(number), Entry, migrations.current_entry)

    def put(self, number: int, entry: Entry) -> None:
        """Write an entry."""
        _write(self._entry_path(number), entry)

    def remove(self, number: int) -> None:
        """Delete an entry. Its shards stay until `sweep`."""
        with resumable(self.folder):
            self._entry_path(number).unlink()

    def sweep(self, entries: Iterable[Entry]) -> None:
        """Delete the shards that none of these entries names, and what a crash left half written."""
        kept = {path for entry in entries for shard in entry.shards for path in shard.paths(self.shards)}
        with resumable(self.folder):
            present = {path for pattern in _SWEPT for path in self.folder.glob(pattern)}
            for path in present - kept:
                path.unlink()

    def located(self, entry: Entry) -> str:
        """Where the log is, if it moved along with the data set; otherwise where it was."""
        nearby = os.path.abspath(os.path.join(self.folder.resolve(), entry.relative))
        if os.path.isfile(nearby) and os.path.realpath(nearby) != os.path.realpath(entry.path):
            return nearby
        return entry.path

    def parts(self, entry: Entry) -> list[Dataset]:
        """A log's shards, with all their columns."""
        path = self.located(entry)
        return [shard.read(self.shards, path, entry.features, entry.program_kind) for shard in entry.shards]

    def _entry_path(self, number: int) -> Path:
        return self.folder / "logs" / f"{number:06}.entry"


def _read(path: Path, stored_type: type[_Stored], migrate: Callable[[dict[str, Any]], dict[str, Any]]) -> _Stored:
    try:
        return msgspec.convert(migrate(json.loads(path.read_bytes())), stored_type)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, CostModelError) as error:
        raise damaged(path, error) from error


def _write(path: Path, value: Description | Entry) -> None:
    """Write a struct with `json`, which unlike msgspec takes a file name that is not UTF-8."""
    table = msgspec.to_builtins(value) | {"features": value.features.written()}
    files.write(path, json.dumps(table) + "\n")
