"""Featurised records, with their stores' rows packed end to end."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from costmodel.datasets import splits
from costmodel.datasets.batches import Batch, BatchSampler
from costmodel.datasets.networks import (
    UNSEEN_NETWORKS,
    HeldOut,
    Networks,
    SplitProtocol,
    network_files,
    published_networks,
    random_networks,
)
from costmodel.datasets.rows import ChainedRows, FeatureRows, SelectedColumns
from costmodel.datasets.tasks import TaskId, TaskNumbering, machine_names
from costmodel.features.sets import Features
from costmodel.graph.workloads.keys import canonical
from costmodel.hardware.description import Hardware
from costmodel.model.kinds import KINDS, LOOP_NESTS, Kind
from costmodel.model.provenance import machine_kind
from costmodel.support.errors import CostModelError, suggestion
from costmodel.support.files import PathLike

RECORD = np.dtype(
    [("start", "i8"), ("stores", "i4"), ("file", "i4"), ("line", "i8"), ("task", "i4"), ("error", "i4"), ("time", "f8")]
)
"""`start` and `stores` locate a record's rows; an invalid one has none. `time` is in seconds, and NaN if unusable."""

_SPLITS = ("task", "machine", "network", "within-task")
_DEFAULT_SHARE = 0.2
_WHAT_A_SPLIT_NEEDS = {
    "task": "logs of more workloads",
    "machine": "the records of several machines, with a table or a folder of logs for each machine",
    "within-task": "a larger share",
}
_ROWS_PER_COPY = 2048
"""Rows are gathered a few at a time, so that the copies stay in the cache."""


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Featurised records, as `load_dataset` gives them. `len` counts the records.

    Attributes:
        features: which columns there are.
        rows: the features, as `[row, column]`: an array, or anything that an array of row numbers can index.
        records: an array of `RECORD`, whose `file` and `task` are numbers into `files` and `tasks`.
        files: the files that the records come from.
        tasks: the groups of records whose times may be compared.
        hardware: the machine that the features describe, if there is only one.
        task_files: the task files that were given, in which a split by network finds the networks.
        networks: in the test part of a split by network, the networks that were held out.
        reasons: why a record cannot run, by its file and line. None if the source gives no reasons.
        kind: the kind of program that the records are of.

    >>> import costmodel
    >>> tasks = costmodel.unpack_demo("data")
    >>> data = costmodel.load_dataset("data/test", tasks=tasks, features="loop_block")
    >>> rows, mask = data.padded()
    >>> len(data), len(data.columns), rows.ndim
    (512, 42, 3)
    """

    features: Features
    rows: FeatureRows
    records: np.ndarray
    files: Sequence[str]
    tasks: Sequence[TaskId]
    hardware: Hardware | None = None
    task_files: Sequence[PathLike] = ()
    networks: Networks | None = None
    reasons: Mapping[tuple[str, int], str] | None = None
    kind: Kind = LOOP_NESTS

    @classmethod
    def of(
        cls,
        features: Features,
        matrices: Sequence[np.ndarray],
        times: Sequence[float],
        tasks: Sequence[TaskId],
        file: str = "",
        lines: Sequence[int] | None = None,
        hardware: Hardware | None = None,
    ) -> "Dataset":
        """Make a data set from each record's `[store, column]` matrix, time and task.

        A time that is not positive counts as none.
        """
        task_numbers = {task: number for number, task in enumerate(dict.fromkeys(tasks))}
        seconds = np.asarray(times, float)
        records = np.zeros(len(matrices), RECORD)
        records["stores"] = [len(matrix) for matrix in matrices]
        records["start"] = np.cumsum(records["stores"]) - records["stores"]
        records["line"] = np.arange(1, len(matrices) + 1) if lines is None else lines
        records["task"] = [task_numbers[task] for task in tasks]
        records["time"] = np.where((seconds > 0) & np.isfinite(seconds), seconds, np.nan)
        no_rows = np.zeros((0, len(features.names)), np.float32)
        rows = np.concatenate([no_rows, *(matrix for matrix in matrices if len(matrix))], dtype=np.float32)
        kind = KINDS[features.kind or LOOP_NESTS.name]
        return cls(features, rows, records, [file], list(task_numbers), hardware, kind=kind)

    @classmethod
    def join(cls, parts: Sequence["Dataset"]) -> "Dataset":
        """The records of several data sets, one after another. Equal tasks and files merge."""
        if len({(part.features, part.kind.name) for part in parts}) != 1:
            raise CostModelError(
                "These sources have different feature sets, so they cannot be used together. Give one kind."
            )
        if len(parts) == 1:
            return parts[0]
        file_numbers: dict[str, int] = {}
        numbering = TaskNumbering()
        records = np.empty(sum(map(len, parts)), RECORD)
        first_record = first_row = 0
        for part in parts:
            new_files = np.array([file_numbers.setdefault(name, len(file_numbers)) for name in part.files], int)
            moved = records[first_record : first_record + len(part)]
            moved[:] = part.records
            moved["start"] += first_row
            moved["file"] = new_files[moved["file"]]
            moved["task"] = numbering.numbers_of(part.tasks)[moved["task"]]
            first_record += len(part)
            first_row += len(part.rows)

        machines = {part.hardware for part in parts if len(part)}
        reasons = [part.reasons for part in parts if part.reasons is not None]
        return cls(
            parts[0].features,
            ChainedRows([part.rows for part in parts]),
            records,
            list(file_numbers),
            numbering.tasks,
            hardware=machines.pop() if len(machines) == 1 else None,
            reasons={place: why for own in reasons for place, why in own.items()} if reasons else None,
            kind=parts[0].kind,
        )

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        sets = " + ".join(self.features.sets)
        return f"<data set of {len(self):,} records of {len(self.present):,} tasks, with {sets}>"

    @property
    def columns(self) -> list[str]:
        """The features' names."""
        return self.features.names

    @property
    def times(self) -> np.ndarray:
        """Each record's seconds; NaN if it failed or was never measured."""
        return self.records["time"]

    @property
    def usable(self) -> np.ndarray:
        """Which records have both features and a time."""
        return (self.records["stores"] > 0) & np.isfinite(self.records["time"])

    @property
    def trusted(self) -> np.ndarray:
        """Which records' times are their kernels' own, and not the host's."""
        return np.array([not self.kind.is_host_bound(task.key) for task in self.tasks], bool)[self.records["task"]]

    @property
    def present(self) -> list[TaskId]:
        """The tasks that have records here."""
        counts = np.bincount(self.records["task"])
        return [self.tasks[number] for number in np.flatnonzero(counts).tolist()]

    def by_task(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each task's number, with the numbers of its records."""
        order = np.argsort(self.records["task"], kind="stable")
        counts = np.bincount(self.records["task"])
        ends = np.cumsum(counts[counts > 0])
        return zip(np.flatnonzero(counts).tolist(), np.split(order, ends[:-1]))

    def padded(
        self, which: np.ndarray | slice = slice(None), stores: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The features of some records, as one array.

        Args:
            which: the records: a slice, a mask, or their numbers in an array of any shape. By default, all.
            stores: the number of stores to pad to; by default the most that any of these records has.

        Returns:
            The features `[..., store, column]`, which are zero in padding, and the mask `[..., store]` of real stores.
        """
        records = self.records[which]
        slots = np.arange(stores or max(int(records["stores"].max(initial=0)), 1))
        mask = slots < records["stores"][..., None]
        features = np.zeros((*mask.shape, self.rows.shape[1]), np.float32)
        flat = features.reshape(-1, features.shape[-1])
        row_numbers = (records["start"][..., None] + slots)[mask]
        places = np.flatnonzero(mask)
        for start in range(0, len(places), _ROWS_PER_COPY):
            some = slice(start, start + _ROWS_PER_COPY)
            flat[places[some]] = self.rows[row_numbers[some]]
        return features, mask

    def select(self, which: np.ndarray) -> "Dataset":
        """Take some of the records.

        Args:
            which: a mask over the records, or their numbers.

        Returns:
            A data set that shares this one's rows.
        """
        return replace(self, records=self.records[which])

    def in_line_order(self) -> "Dataset":
        """The records of one file, sorted by their lines."""
        return self.select(np.argsort(self.records["line"], kind="stable"))

    def narrowed(self, features: Features) -> "Dataset":
        """This data set with only the columns of `features`. If it lacks some, it is returned as it is."""
        if features == self.features or not self.features.holds(features):
            return self
        numbers = {name: number for number, name in enumerate(self.columns)}
        rows = SelectedColumns(self.rows, [numbers[name] for name in features.names])
        return replace(self, features=features, rows=rows)

    def without_rows(self) -> "Dataset":
        """The same records without their features, which then take no memory."""
        return replace(self, rows=np.zeros((0, 0), np.float32))

    def with_tasks(self, change: Callable[[TaskId], TaskId]) -> "Dataset":
        """The same records, with a change made to every task. Tasks that become equal merge."""
        numbering = TaskNumbering()
        numbers = numbering.numbers_of(map(change, self.tasks))
        records = self.records
        if len(numbering.tasks) < len(self.tasks):
            records = records.copy()
            records["task"] = numbers[records["task"]]
        return replace(self, records=records, tasks=numbering.tasks)

    def split(
        self, by: str = "task", share: float | None = None, seed: int = 0, protocol: SplitProtocol | None = None
    ) -> tuple["Dataset", "Dataset"]:
        """Divide the records into a part to train on and a part to test on.

        Args:
            by: what is held out. `"task"` holds out workloads, each on all its machines at once. `"machine"` holds out
                machines, which are told apart by their descriptions, or by their folders where they have none.
                `"within-task"` holds out some of each task's records. `"network"` holds out the tasks of TenSet's
                five test networks, or with a `share` those of random networks.
            share: about how much is held out; by default 0.2.
            seed: the same seed gives the same split.
            protocol: for TenSet's test networks, whether the training part drops ResNet-18's tasks too, as in
                `"tenset"` (the default), or keeps them, as in `"tlp"`.

        Returns:
            The training part and the test part.
        """
        if by not in _SPLITS:
            raise CostModelError(f"Cannot split by {by!r}. {suggestion(str(by), _SPLITS)}")
        if share is not None and not 0 < share < 1:
            raise CostModelError(f"The share is {share!r}. Give a number between 0 and 1.")
        if protocol is not None and protocol not in UNSEEN_NETWORKS:
            raise CostModelError(f"There is no protocol {protocol!r}. {suggestion(str(protocol), UNSEEN_NETWORKS)}")
        if protocol is not None and (by != "network" or share is not None):
            raise CostModelError('A `protocol` names the networks to hold out. Give by="network" and no `share`.')

        if by == "network":
            paths = network_files(self.task_files)
            machine_kinds = {machine_kind(task.target) for task in self.present}
            if share is None:
                return self.without(published_networks(paths, machine_kinds, protocol or "tenset"))
            return self.without(random_networks(paths, machine_kinds, share, seed))
        mask = self.held_out(by, share or _DEFAULT_SHARE, seed, least=1)
        if not mask.any():
            raise CostModelError(f"A split by {by} would hold nothing out. Give {_WHAT_A_SPLIT_NEEDS[by]}.")
        return self.select(~mask), self.select(mask)

    def without(self, held: HeldOut) -> tuple["Dataset", "Dataset"]:
        """The records that belong to none of these networks, and those of the test networks."""
        is_test = self._belongs_to(held.test)
        is_held = is_test | self._belongs_to(held.unseen)
        if not is_test.any() or is_held.all():
            raise CostModelError(
                f"{'Every' if is_test.any() else 'No'} record belongs to a network that is held out "
                f"({', '.join([*held.test, *held.unseen])}). Give logs of their tasks, and of others."
            )
        return self.select(~is_held), replace(self.select(is_test), networks=held.test)

    def _belongs_to(self, networks: Networks) -> np.ndarray:
        """A mask of the records whose workload one of these networks runs."""
        keys = {canonical(key) for weights in networks.values() for key in weights}
        return np.array([canonical(task.key) in keys for task in self.tasks])[self.records["task"]]

    def held_out(
        self, by: str, share: float, seed: int, fold: int = 0, tasks: list[np.ndarray] | None = None, least: int = 0
    ) -> np.ndarray:
        """A mask of the records that one fold of a split by task, by machine or within tasks holds out.

        Only `tasks` take part, each given as the numbers of its records. At least `least` workloads are held out, and
        for any positive share at least one machine, as long as another is left.
        """
        if tasks is None:
            tasks = [records for _, records in self.by_task()]
        if by == "within-task":
            return splits.within_tasks(len(self), tasks, share, seed, fold)
        ids = [self.tasks[self.records["task"][records[0]]] for records in tasks]
        if by == "machine":
            names = machine_names(ids)
            if share > 0:
                least = max(least, 1)
        else:
            first_spelling = {canonical(task.key): task.key for task in reversed(ids)}
            names = [first_spelling[canonical(task.key)] for task in ids]
        return splits.by_name(len(self), tasks, names, share, seed, fold, least)

    def batches(self, tasks: int = 16, records: int = 16, seed: int = 0, steps: int | None = None) -> Iterator[Batch]:
        """Draw random batches, for a training loop of your own.

        Args:
            tasks: the tasks of a batch.
            records: the measured records of each task.
            seed: the same seed gives the same batches.
            steps: how many batches to draw; by default there is no end.

        Returns:
            Batches, each with `rows`, `mask`, `labels` and `where`.
        """
        if tasks < 1 or records < 1:
            raise CostModelError(f"A batch cannot have {tasks} tasks of {records} records. Give positive numbers.")
        sampler = self.sampler(self.learnable(), (tasks, records), (seed,))
        return map(sampler.batch, itertools.count() if steps is None else range(steps))

    def sampler(
        self,
        groups: list[np.ndarray],
        shape: tuple[int, int],
        seed: tuple[int, ...],
        stores: int = 0,
        by_records: float = 0,
    ) -> BatchSampler:
        """A sampler of these groups of records, which pads to `stores`, or else to the most that they have."""
        padded = partial(self.padded, stores=stores or self.most_stores(groups))
        counted = self.trusted[[records[0] for records in groups]]
        return BatchSampler(padded, self.times, groups, shape, seed, by_records, counted)

    def most_stores(self, groups: list[np.ndarray]) -> int:
        """The most stores that any record of these groups has."""
        return max(int(self.records["stores"][records].max()) for records in groups)

    def comparable(self, groups: list[np.ndarray] | None = None) -> list[np.ndarray]:
        """The groups of records that have a pair to learn from. By default a group is a task's usable records."""
        if groups is None:
            usable = self.usable
            groups = [records[usable[records]] for _, records in self.by_task()]
        return [records for records in groups if len(records) > 1 and np.ptp(self.times[records]) > 0]

    def learnable(self) -> list[np.ndarray]:
        """The usable records of each task that has a pair to learn from. It is an error if no task has."""
        groups = self.comparable()
        if not groups:
            raise CostModelError(
                "Nothing to learn from: no task has two measured records with different times. Give more logs."
            )
        return groups
