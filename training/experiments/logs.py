"""The logs that an experiment's config names."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from costmodel.datasets.dataset import Dataset
from costmodel.datasets.disk.store import DatasetFolder, Stamp
from costmodel.datasets.kernels.reading import ReadableKernel
from costmodel.datasets.kernels.registry import IN_SOURCE, register_kernels
from costmodel.datasets.networks import HeldOut, network_files, published_networks
from costmodel.datasets.sources.combined import Sources
from costmodel.datasets.sources.options import Reading
from costmodel.datasets.sources.source import FileFingerprint
from costmodel.datasets.updating import Update
from costmodel.features.sets import Features
from costmodel.hardware.machines import load_hardware
from costmodel.model.provenance import machine_kind
from costmodel.schedule.program import KindName
from costmodel.support.config import shipped
from costmodel.support.errors import CostModelError, log
from costmodel.support.files import PathLike, listed
from costmodel.support.outputs import claimed
from costmodel.training.experiments.digests import digest
from costmodel.training.experiments.settings import Data, beside


class LogSet(NamedTuple):
    """One side of one of an experiment's data sets. It is picklable, so that a job on any machine can load it."""

    digest: str
    """Covers all that the features and the grouping into tasks depend on, but not where the files lie."""
    kind: KindName = KindName.LOOP_NESTS
    paths: tuple[str, ...] = ()
    reading: Reading = {}  # noqa: RUF012
    same_machine: bool = False
    stored: tuple[Features, ...] = ()
    """The features of each path, if they are data sets on disk. Those are read where they are."""
    networks: HeldOut | None = None
    """The networks that a split by network holds out."""
    source_kernels: Mapping[str, ReadableKernel] = {}
    """Those that front ends have registered, which a job's process does not import."""

    def prepare(self, folder: Path, features: Features, ray: str | None) -> None:
        """Featurise the logs into a data set in `folder`, as far as that has not been done."""
        if self.stored:
            return
        log.info(f"Featurising {len(self.paths)} logs, where not done yet...")
        sources = Sources.find(self.paths, ray, **self.reading)
        with claimed(folder):
            Update(DatasetFolder(folder), sources.sources, features, sources.options, prune=True).run(strict=False)

    def load(self, folder: Path, features: Features) -> Dataset:
        """The records, from the user's data sets or from the one that `prepare` made in `folder`."""
        register_kernels(self.source_kernels)
        if not self.stored:
            return Sources.find(folder, same_machine=self.same_machine).dataset(features)
        features = features.at_revision_of(self.stored[0])
        needs_logs = not all(stored.holds(features) for stored in self.stored)
        reading = self.reading.copy() if needs_logs else Reading(hardware=self.reading.get("hardware"))
        reading["same_machine"] = self.same_machine
        return Sources.find(self.paths, **reading).dataset(features)


class FilesDigest(TypedDict):
    """How many files one side of a data set has, and a digest of their own digests, in order."""

    files: int
    sha256: str


class ExperimentLogs:
    """Finds each data set's files when they are first asked for, and takes their digests."""

    def __init__(self, config: Path, sets: dict[str, Data], root: Path, workloads: list[PathLike]) -> None:
        self.config = config
        self.sets = sets
        self.root = root
        self.workloads = workloads
        self.described: dict[str, dict[str, FilesDigest]] = {}
        self._found: dict[tuple[str, str], LogSet] = {}

    def find(self, name: str, side: str) -> LogSet:
        """The logs of one `side` of a data set: its "train" or its "test", or the "logs" that it splits."""
        if (name, side) not in self._found:
            try:
                self._found[name, side] = self._find(name, side)
            except CostModelError as error:
                hint = f"Its paths start at {self.root}; --data changes that."
                raise CostModelError(f"{self.config}: data set {name!r}: {error} {hint}") from error
        return self._found[name, side]

    def _find(self, name: str, side: str) -> LogSet:
        data = self.sets[name]
        tasks = self._paths(data.tasks)
        hardware = load_hardware(beside(data.hardware, self.root, "hardware")) if data.hardware else None
        reading = Reading(tasks=tasks, hardware=hardware, kernel=data.kernel or None)
        named = self._paths(getattr(data, side))
        lists = self._paths(getattr(data, f"{side}_list"))
        sources = Sources.open(named, lists=lists, tasks=tasks, hardware=hardware, kernel=reading["kernel"])
        if sources.use("workloads"):
            reading["workloads"] = self.workloads
        paths = tuple(str(Path(source.path).absolute()) for source in sources.sources)
        if side == "test":
            _warn_of_shared_logs(name, self.find(name, "train").paths, paths)
        stored = tuple(source.stored_features for source in sources.sources if source.stored_features)
        if 0 < len(stored) < len(paths):
            raise CostModelError(f"`{side}` names both logs and featurised data sets. Give one kind.")

        fingerprints = [fingerprint for source in sources.sources for fingerprint in source.fingerprints()]
        definitions = [] if stored else [*_task_files(tasks), *listed(reading.get("workloads"))]
        hashes = [each.sha256 for each in fingerprints] + [Stamp.of(str(path)).sha256 for path in definitions]
        contents = hashlib.sha256(bytes.fromhex("".join(hashes))).hexdigest()
        self.described.setdefault(name, {})[side] = {"files": len(fingerprints), "sha256": contents}

        networks = _held_out_networks(sources, tasks) if data.split == "network" and side == "logs" else None
        may_be_named = [] if hardware or stored else [load_hardware(each) for each in shipped("hardware")]
        depends_on = [each.depends_on for each in fingerprints]
        key = digest(contents, _folders(fingerprints), depends_on, may_be_named, networks, data.same_machine)
        return LogSet(key, sources.kind.name, paths, reading, data.same_machine, stored, networks, dict(IN_SOURCE))

    def _paths(self, names: str | Sequence[str] | None) -> list[Path]:
        return [(self.root / name).absolute() for name in listed(names)]


def _warn_of_shared_logs(name: str, training: Sequence[str], test: Sequence[str]) -> None:
    shared = {Path(path).resolve() for path in training} & {Path(path).resolve() for path in test}
    if shared:
        log.warning(f"Data set {name!r} tests on {len(shared)} logs that it also trains on.")


def _task_files(paths: Sequence[Path]) -> list[Path]:
    found: list[Path] = []
    for path in paths:
        found += sorted(path.glob("*.pkl")) if path.is_dir() else [path]
    return found


def _folders(fingerprints: Sequence[FileFingerprint]) -> list[tuple[str, int]]:
    """The name and the number of each file's folder. The name may be a machine's, and the number groups the tasks."""
    folders = [Path(each.path).absolute().parent for each in fingerprints]
    numbers = {folder: number for number, folder in enumerate(dict.fromkeys(folders))}
    return [(folder.name, numbers[folder]) for folder in folders]


def _held_out_networks(sources: Sources, tasks: Sequence[Path]) -> HeldOut:
    first = sources.sources[0]
    if not sources.use("tasks"):
        raise CostModelError(f'{first.path} is {first.noun}, and belongs to no network. Split by "task" or "machine".')
    targets = {target for source in sources.sources for target in source.sample_targets()}
    return published_networks(network_files(tasks), set(map(machine_kind, targets)))
