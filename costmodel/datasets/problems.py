"""Telling the user what is wrong with their records."""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from costmodel.datasets.chunks import Featurized, Problem
from costmodel.datasets.dataset import Dataset
from costmodel.formats.log import describe_errors
from costmodel.support.errors import CostModelError, log

HOST_BOUND_REASON = "these times are mostly the host's, and not the GPU's"

_PROBLEMS_SHOWN = 5
_LINES_SHOWN = 20


def reported(chunks: Iterable[Featurized], strict: bool, has_records: bool = False) -> Iterator[Featurized]:
    """Pass chunks on, and warn of their problems.

    With `strict`, the first problem is an error. If no record at all can be read, and `has_records` does not say that
    there are others, the worst problem of the first faulty chunk is an error. So warnings wait for the first record.
    """
    warnings: list[str] = []
    worst: Problem | None = None
    generic_folders: set[str] = set()
    for chunk in chunks:
        path = chunk.data.files[0]
        if chunk.problems and strict:
            raise CostModelError(chunk.problems[0].text)
        if chunk.problems and worst is None:
            worst = max(chunk.problems, key=lambda problem: problem.records)
        warnings += _warnings_of(path, chunk.problems)
        if chunk.assumes_machine:
            folder = os.path.dirname(os.path.abspath(path)) if os.path.exists(path) else path
            if folder not in generic_folders:
                generic_folders.add(folder)
                warnings.append(_generic_machine_warning(folder, chunk.data))
        has_records = has_records or chunk.readable
        if has_records:
            for warning in warnings:
                log.warning(warning)
            warnings.clear()
        yield chunk
    if worst and not has_records:
        raise CostModelError(worst.text)


def _generic_machine_warning(folder: str, data: Dataset) -> str:
    assumed = data.hardware
    cores = f" (with {assumed.cores} cores)" if assumed and assumed.kind == "cpu" else ""
    return f"{folder}: nothing names the machine of these logs, so a generic one is assumed{cores}. Give --hardware."


def _warnings_of(path: str, problems: Sequence[Problem]) -> list[str]:
    """The first few problems in full, the other lines' numbers, and every problem of the file as a whole."""
    warnings = [_with_count(problem) for problem in problems[:_PROBLEMS_SHOWN]]
    others = problems[_PROBLEMS_SHOWN:]
    of_lines = [problem for problem in others if problem.records]
    if of_lines:
        lines = ", ".join(str(problem.line) for problem in of_lines[:_LINES_SHOWN])
        if len(of_lines) > _LINES_SHOWN:
            lines += ", ..."
        count = sum(problem.records for problem in of_lines)
        warnings.append(f"{path}: {count} more records left out, at lines {lines}.")
    return warnings + [problem.text for problem in others if not problem.records]


def _with_count(problem: Problem) -> str:
    if problem.records == 0:
        return problem.text
    if problem.records == 1:
        return f"{problem.text} (left out)"
    return f"{problem.text} ({problem.records} records left out)"


def report_unusable(data: Dataset) -> None:
    """Say how many records cannot be learned from or judged by, and why."""
    records = data.records
    failed = records["error"] != 0
    untimed = ~failed & ~np.isfinite(records["time"])
    featureless = ~failed & ~untimed & ~data.usable

    records_by_file = np.bincount(records["file"], minlength=len(data.files))
    failures_by_file = np.bincount(records["file"][failed], minlength=len(data.files))
    for file in np.flatnonzero((failures_by_file == records_by_file) & (records_by_file > 0)).tolist():
        errors = describe_errors(records["error"][records["file"] == file])
        log.warning(f"{data.files[file]}: every measurement failed ({errors}).")

    counts = {
        f"failed ({describe_errors(records['error'][failed])})": failed.sum(),
        "unmeasured, or timed at zero or less": untimed.sum(),
        "without features": featureless.sum(),
    }
    left_out = "; ".join(f"{count} {reason}" for reason, count in counts.items() if count)
    usable = f"{(data.usable & data.trusted).sum()} of {len(data)} records are usable"
    log.info(f"{usable}; left out: {left_out}." if left_out else f"{usable}.")

    host_bound = records[data.usable & ~data.trusted]
    for file, count in zip(*np.unique(host_bound["file"], return_counts=True)):
        log.warning(f"{data.files[file]}: its {count} shortest rows are left out, since {HOST_BOUND_REASON}.")


def report_training_data(data: Dataset) -> None:
    """Say what training cannot use. It is an error if every measurement failed."""
    if len(data) and (data.records["error"] != 0).all():
        raise CostModelError(
            f"{data.files[0]}: every measurement failed ({describe_errors(data.records['error'])}), so there is "
            "nothing to learn from. Give logs that hold measured times."
        )
    report_unusable(data)
    if data.usable.any() and not (data.usable & data.trusted).any():
        raise CostModelError(f"{data.files[0]}: every row is left out. Time larger shapes, as `costmodel time` does.")
    tasks = len(data.present)
    without_pairs = tasks - len(data.comparable())
    if without_pairs:
        log.info(f"{without_pairs} of {tasks} tasks have no two different times, and add no pairs.")
