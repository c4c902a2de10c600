"""Lowered logs and schedules to data sets, through the same extractor that a model scores with."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from costmodel.datasets.dataset import RECORD, Dataset, TaskId, merged
from costmodel.datasets.logs.lowering import Lowered, Piece, Problem, Run, lower_piece
from costmodel.datasets.logs.pieces import Stretch
from costmodel.features import extract, on_chip
from costmodel.features.core.batching import machine_of
from costmodel.features.core.families import FROM_LOGS, Buckets
from costmodel.features.sets import Features
from costmodel.formats.catalog import Definitions
from costmodel.formats.log import lines_of, parse_record
from costmodel.hardware.description import Hardware
from costmodel.hardware.machines import generic_hardware
from costmodel.hardware.origin import Origin
from costmodel.hardware.target import Target
from costmodel.lowering.tabulation.tabulate import FamilyTables
from costmodel.schedule.sketch import Schedule


class Featurized(NamedTuple):
    """A stretch of a log, and whether it is the `last`. Its tasks name no machine yet.

    `lowered` is whether any record could be lowered, and `generic` whether the features had to assume a machine.
    """

    data: Dataset
    last: bool = True
    problems: Sequence[Problem] = ()
    lowered: bool = True
    generic: bool = False


class Featurizer:
    """Turns lowered pieces into data sets. It can be sent to another machine before its first use."""

    def __init__(self, features: Features, definitions: Definitions) -> None:
        self.features, self.definitions = features, definitions
        self._buckets = Buckets(FROM_LOGS)

    def __call__(self, piece: Piece, origin: Origin) -> Featurized:
        """Lower a piece too."""
        part = lower_piece(piece, self.definitions)
        return self.stretch(Stretch([part], not part.continues_after), origin, piece.run)

    def stretch(self, stretch: Stretch, origin: Origin, run: Run | None = None) -> Featurized:
        targets = {target for part in stretch.parts for _, target in part.tasks}
        known = {target: origin.machine(target) for target in targets}
        machines = {target: found or generic_hardware(target) for target, found in known.items()}
        data = Dataset.join([self._piece(part, machines, run) for part in stretch.parts])
        return Featurized(
            data.select(np.argsort(data.records["line"], kind="stable")),
            stretch.last,
            sorted(problem for part in stretch.parts for problem in part.problems),
            any(part.families for part in stretch.parts),
            self.features.needs_hardware and None in known.values(),
        )

    def _piece(self, part: Lowered, known: dict[Target, Hardware], run: Run | None) -> Dataset:
        targets = [target for _, target in part.tasks]
        records = np.zeros(len(part.line), RECORD)
        for name in ("line", "time", "error", "task"):
            records[name] = getattr(part, name)
        rows, start, machines = list[np.ndarray](), 0, []
        groups: dict[Target, list[tuple[np.ndarray, FamilyTables]]] = {}
        for family in part.families:
            groups.setdefault(targets[part.task[family[0][0]]], []).append(family)
        for target, group in groups.items():
            positions = np.concatenate([at for at, _ in group])
            machines.append(known[target])
            if on_chip.KEY in self.features.sets:
                schedules = self._schedules(part.path, [part.line[position] for position in positions], run)
                features, mask, valid = extract.of_schedules(self.features, schedules, machines[-1])
            else:
                machine, tables = machine_of(machines[-1], target), [tables for _, tables in group]
                features, mask, valid = extract.rows_of_families(self.features, self._buckets, machine, tables)
            ran = np.isfinite(records["time"][positions])  # what ran is valid, whatever the rules say
            mask = mask & (valid | ran)[:, None]
            stores = mask.sum(1)
            records["stores"][positions], records["start"][positions] = stores, start + np.cumsum(stores) - stores
            rows.append(features[mask])
            start += len(rows[-1])
        ids: dict[Any, tuple[int, TaskId]] = {}
        records["task"] = merged((TaskId(key, target.text.strip(), "") for key, target in part.tasks), ids)[
            records["task"]
        ]
        hardware = machines[0] if machines and all(each == machines[0] for each in machines) else None
        whole = rows[0] if len(rows) == 1 else np.concatenate([np.zeros((0, len(self.features.names)), "f4"), *rows])
        return Dataset(self.features, whole, records, [part.path], [task for _, task in ids.values()], hardware)

    def _schedules(self, path: str, lines: list[int], run: Run | None) -> list[Schedule]:
        """Read some records again, for features that need more than the tables."""
        wanted, catalog = set(lines), self.definitions.catalog()
        found = ((number, text) for number, text in (run.lines if run else lines_of(path)) if number in wanted)
        texts = dict(itertools.islice(found, len(wanted)))
        return [catalog.schedule(parse_record(texts[line])) for line in lines]


def featurize_schedules(
    features: Features, schedules: Sequence[Schedule], times: Sequence[float], hardware: Hardware | None = None
) -> Dataset:
    """Schedules of one target, with their times; one task for each workload."""
    values, mask, _ = extract.of_schedules(features, schedules, hardware)
    tasks = [TaskId(schedule.sketch.graph.key, schedule.sketch.target.text, "") for schedule in schedules]
    return Dataset.of(features, [rows[keep] for rows, keep in zip(values, mask)], times, tasks, hardware=hardware)
