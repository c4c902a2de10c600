"""Lowered logs and schedules to data sets, through the same extractor that a model scores with."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from costmodel.errors import CostModelError, log
from costmodel.features import extract, on_chip
from costmodel.features.batching import each_once, in_chunks, machine_of
from costmodel.features.sets import Features, Machine
from costmodel.formats.batches import Lowered, Problem
from costmodel.formats.catalog import Catalog
from costmodel.formats.log import lines_of, parse_record
from costmodel.hardware import Hardware, Target, generic_hardware, known_hardware, load_hardware
from costmodel.schedule.sketch import Schedule
from costmodel.schedule.tables import Bucket, Tables, bucket_of, concatenate, covering, pad
from costmodel.training.dataset import RECORD, Dataset, TaskId

_SHOWN = 5
_CHUNK = 256
_FEW = 32


class Featurizer:
    """Turns each log's pieces into a data set, and reports the logs' problems.

    Problems are warnings, unless `strict` is set or no record at all is usable: then the first one is the error.
    """

    def __init__(
        self,
        features: Features,
        hardware: Hardware | None = None,
        same_machine: bool = False,
        strict: bool = False,
        catalog: Catalog | None = None,
    ) -> None:
        self.catalog = catalog or Catalog()
        self.features, self.hardware, self.same_machine, self.strict = features, hardware, same_machine, strict
        self._open: Bucket | None = None
        self._folded: Bucket | None = None
        self._machines: dict[tuple[Target, str], Hardware] = {}

    def logs(self, pieces: Iterable[Lowered]) -> Iterator[Dataset]:
        held: list[str] = []
        first, sound = None, False
        for path, group in itertools.groupby(pieces, lambda each: each.piece.path):
            parts = list(group)
            problems = sorted(problem for part in parts for problem in part.problems)
            if problems and self.strict:
                raise CostModelError(problems[0].text)
            if not problems and not any(part.line for part in parts):
                problems = [Problem(1, f"{path}: holds no records. Give an Ansor log, with one JSON record a line.", 0)]
            first = first or (max(problems, key=lambda problem: problem.records) if problems else None)
            held += _described(path, problems)
            sound = sound or any(part.shared or part.folded for part in parts)
            while sound and held:
                log.warning(held.pop(0))
            yield self._dataset(path, parts)
        if first and not sound:
            raise CostModelError(first.text)

    def _dataset(self, path: str, parts: list[Lowered]) -> Dataset:
        data = Dataset.join([self._piece(path, part) for part in parts])
        return data.select(np.argsort(data.records["line"], kind="stable"))

    def _piece(self, path: str, part: Lowered) -> Dataset:
        folder = Path(os.path.abspath(path)).parent
        targets = [target for _, target in part.tasks]
        records = np.zeros(len(part.line), RECORD)
        for name in ("line", "time", "error", "task"):
            records[name] = getattr(part, name)
        rows, start, machines = [np.zeros((0, len(self.features.names)), np.float32)], 0, []
        for positions, tables, knobs in [*part.shared, *((*each, None) for each in part.folded)]:
            target = targets[part.task[positions[0]]]
            machines.append(self._machine(target, folder))
            if on_chip.KEY in self.features.sets:
                schedules = self._schedules(path, [part.line[position] for position in positions])
                features, mask, valid = extract.of_schedules(self.features, schedules, machines[-1])
            else:
                features, mask, valid = self._run(machine_of(machines[-1], target), tables, knobs)
            ran = np.isfinite(records["time"][positions])  # what ran is valid, whatever the rules say
            mask = mask & (valid | ran)[:, None]
            stores = mask.sum(1)
            records["stores"][positions], records["start"][positions] = stores, start + np.cumsum(stores) - stores
            rows.append(features[mask])
            start += len(rows[-1])
        tasks = [
            TaskId(key, target.text.strip(), "" if self.same_machine else str(folder)) for key, target in part.tasks
        ]
        ids = {task: n for n, task in enumerate(dict.fromkeys(tasks))}
        records["task"] = np.array([ids[task] for task in tasks], int)[records["task"]]
        hardware = machines[0] if machines and all(each == machines[0] for each in machines) else None
        return Dataset(self.features, np.concatenate(rows), records, [path], list(ids), hardware)

    def _run(
        self, machine: Machine, tables: Tables, knobs: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Buckets only grow, so that XLA compiles once or twice for a whole collection of logs."""
        if knobs is not None:
            self._open = covering(
                [bucket_of(tables)._replace(levels=max(len(tables.program), 1)).roomy(), *filter(None, [self._open])]
            )
            return in_chunks(
                partial(extract.rows_from_host, self.features, machine), pad(tables, self._open), knobs, _CHUNK
            )
        bucket = bucket_of(tables)
        if (
            self._open
            and not self._folded
            and len(tables.sizes) <= _FEW
            and covering([bucket, self._open]) == self._open
        ):
            few = [self._run(machine, Tables(*one), np.zeros((1, 0), np.float32)) for one in zip(*tables)]
            return tuple(map(np.concatenate, zip(*few)))  # type: ignore[return-value]
        self._folded = covering([bucket.roomy(), *filter(None, [self._folded])])
        return each_once(
            partial(extract.rows_of_schedules, self.features, machine), concatenate([tables], self._folded)
        )

    def _schedules(self, path: str, lines: list[int]) -> list[Schedule]:
        """Read some records again, for features that need more than the tables."""
        wanted = set(lines)
        texts = {number: text for number, text in lines_of(path) if number in wanted}
        return [self.catalog.schedule(parse_record(texts[line])) for line in lines]

    def _machine(self, target: Target, folder: Path) -> Hardware:
        if (target, folder.name) not in self._machines:
            beside = folder.parent.parent / "hardware" / f"{folder.name}.toml"  # where `collect` describes its machine
            found = self.hardware or (
                load_hardware(beside) if beside.is_file() else known_hardware(target, folder.name)
            )
            if found is None and self.features.needs_hardware:
                log.warning(
                    f"{folder}: nothing names the machine of these logs, so a generic one is assumed. Give --hardware."
                )
            self._machines[target, folder.name] = found or generic_hardware(target)
        return self._machines[target, folder.name]


def _described(path: str, problems: list[Problem]) -> list[str]:
    lines = [
        p.text + (f" ({p.records} records left out)" if p.records > 1 else " (left out)" * p.records)
        for p in problems[:_SHOWN]
    ]
    rest = problems[_SHOWN:]
    places = ", ".join(str(problem.line) for problem in rest[:20]) + ", ..." * (len(rest) > 20)
    return lines + [f"{path}: {sum(p.records for p in rest)} more records left out, at lines {places}."] * bool(rest)


def featurize_schedules(
    features: Features, schedules: Sequence[Schedule], times: Sequence[float], hardware: Hardware | None = None
) -> Dataset:
    """Schedules of one target, with their times; one task for each workload."""
    values, mask, _ = extract.of_schedules(features, schedules, hardware)
    tasks = [TaskId(schedule.sketch.graph.key, schedule.sketch.target.text, "") for schedule in schedules]
    return Dataset.of(features, [rows[keep] for rows, keep in zip(values, mask)], times, tasks, hardware=hardware)
