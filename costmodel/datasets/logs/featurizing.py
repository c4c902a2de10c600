"""Turning lowered logs and schedules into data sets, through the same extractor that a model scores with."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from costmodel.datasets.chunks import Featurized, Problem
from costmodel.datasets.dataset import RECORD, Dataset
from costmodel.datasets.logs.lowering import LoweredFamily, LoweredPiece, Needs, Piece, Run, lower_piece
from costmodel.datasets.logs.pieces import LoweredRun
from costmodel.datasets.tasks import TaskId, TaskNumbering
from costmodel.features import extract
from costmodel.features.core.families import Buckets, PaddingBudget
from costmodel.features.core.machine import machine_of
from costmodel.features.sets import Features
from costmodel.formats.catalog import Definitions
from costmodel.formats.log import Record
from costmodel.hardware.description import Hardware
from costmodel.hardware.machines import generic_hardware
from costmodel.hardware.origin import Origin
from costmodel.hardware.target import Target
from costmodel.schedule.sketch import Schedule, Structure
from costmodel.support.errors import CostModelError

_RECORDS_WORTH_OPTIMISING = 2000
"""For fewer, XLA's optimisations cost a first command a second or two, and save a later one a tenth of that."""


class Featurizer:
    """Extracts the features of so many `logs` of Ansor's. It can be sent to another machine before its first use."""

    def __init__(self, features: Features, definitions: Definitions, logs: int = 1) -> None:
        self.features = features
        self.definitions = definitions
        self.needs = Needs(fields=features.fields, sketches=bool(features.of_sketch))
        self._buckets = Buckets(PaddingBudget.FROM_LOGS)
        self._logs = logs
        self._runs_read = 0
        self._records_read = 0
        self._optimised = False

    def __call__(self, piece: Piece, origin: Origin) -> Featurized:
        """Lower a piece, and featurise it."""
        lowered = lower_piece(piece, self.definitions)
        return self.of_run(LoweredRun([lowered], last=not lowered.continues_after), origin)

    def of_records(self, path: str, records: Iterable[Record], origin: Origin) -> Featurized:
        """Featurise records that are in memory, as if they stood on their lines of the file `path`."""
        run = Run([(record.line, record.to_json()) for record in records])
        return self(Piece(path, needs=self.needs, run=run), origin)

    def of_run(self, run: LoweredRun, origin: Origin) -> Featurized:
        """Featurise a run that has been lowered."""
        self._count(run)
        targets = {target for piece in run.pieces for _, target in piece.tasks}
        machines = {target: origin.machine(target) for target in targets}
        data = Dataset.join([self._dataset(piece, machines) for piece in run.pieces]).in_line_order()
        problems = sorted(problem for piece in run.pieces for problem in piece.problems)
        if not problems and not len(data):
            text = f"{data.files[0]}: holds no records. Give an Ansor log, with one JSON record a line."
            problems = [Problem(1, text, records=0)]
        return Featurized(
            data,
            problems,
            last=run.last,
            readable=any(piece.families for piece in run.pieces),
            assumes_machine=self.features.needs_hardware and None in machines.values(),
        )

    def _count(self, run: LoweredRun) -> None:
        """Let XLA optimise from now on if the job is large, assuming that its other logs are like those so far."""
        self._runs_read += 1
        self._records_read += sum(len(piece.line) for piece in run.pieces)
        expected = self._records_read * max(self._logs / self._runs_read, 1)
        self._optimised |= expected >= _RECORDS_WORTH_OPTIMISING

    def _dataset(self, piece: LoweredPiece, machines: Mapping[Target, Hardware | None]) -> Dataset:
        records = np.zeros(len(piece.line), RECORD)
        for name in ("line", "time", "error", "task"):
            records[name] = getattr(piece, name)
        sketches = self._sketches(piece)
        rows: list[np.ndarray] = []
        used_machines = set()
        for target, families in _families_by_target(piece).items():
            hardware = machines[target] or generic_hardware(target)
            used_machines.add(hardware)
            positions = np.concatenate([family.positions for family in families])
            given = extract.given_rows(self.features, sketches, hardware, positions)
            tables = [family.tables for family in families]
            machine = machine_of(hardware, target)
            values, mask, valid = extract.rows_of_families(
                self.features, self._buckets, machine, tables, given, self._optimised
            )
            ran = np.isfinite(records["time"][positions])  # what ran is valid, whatever the rules say
            mask = mask & (valid | ran)[:, None]
            check_finite(self.features, values, mask, piece.path, records["line"][positions])
            stores = mask.sum(1)
            records["stores"][positions] = stores
            records["start"][positions] = sum(map(len, rows)) + np.cumsum(stores) - stores
            rows.append(values[mask])

        numbering = TaskNumbering()
        tasks = (TaskId(key, target.text.strip(), "", machines[target]) for key, target in piece.tasks)
        records["task"] = numbering.numbers_of(tasks)[records["task"]]
        only_machine = used_machines.pop() if len(used_machines) == 1 else None
        return Dataset(self.features, self._concatenated(rows), records, [piece.path], numbering.tasks, only_machine)

    def _sketches(self, piece: LoweredPiece) -> list[extract.OfSketch]:
        tasks = list(piece.tasks)
        sketches: list[extract.OfSketch] = []
        for positions, steps, knobs in piece.sketches:
            key, target = tasks[piece.task[positions[0]]]
            graph = self.definitions.catalog().graph(key)
            sketches.append((positions, Structure(graph, target, steps), knobs))
        return sketches

    def _concatenated(self, rows: list[np.ndarray]) -> np.ndarray:
        if len(rows) == 1:
            return rows[0]
        return np.concatenate([np.zeros((0, len(self.features.names)), np.float32), *rows])


def _families_by_target(piece: LoweredPiece) -> dict[Target, list[LoweredFamily]]:
    targets = [target for _, target in piece.tasks]
    groups: dict[Target, list[LoweredFamily]] = {}
    for family in piece.families:
        task = piece.task[family.positions[0]]
        groups.setdefault(targets[task], []).append(family)
    return groups


def check_finite(features: Features, values: np.ndarray, mask: np.ndarray, path: str, lines: np.ndarray) -> None:
    """Refuse features `[record, store, column]` in which a researcher's set gives a NaN or an infinity."""
    if not features.own:
        return
    faults = np.argwhere(~np.isfinite(values) & mask[..., None])
    if len(faults):
        record, store, column = faults[0]
        set_name, _, column_name = features.names[column].partition(".")
        raise CostModelError(
            f"{path}:{lines[record]}: the feature set {set_name!r} gives {values[record, store, column]} in its "
            f"column {column_name!r}. It must give finite numbers, and no NaN: guard its logarithms, roots and "
            "divisions."
        )


def featurize_schedules(
    features: Features, schedules: Sequence[Schedule], times: Sequence[float], hardware: Hardware | None = None
) -> Dataset:
    """A data set of some schedules of one target and their times, with a task for each workload."""
    values, mask, _ = extract.of_schedules(features, schedules, hardware)
    matrices = [rows[real] for rows, real in zip(values, mask)]
    tasks = [TaskId(schedule.sketch.graph.key, schedule.sketch.target.text, "", hardware) for schedule in schedules]
    return Dataset.of(features, matrices, times, tasks, hardware=hardware)
