"""A log that grows one measurement at a time, and survives a kill, a full disk and a second run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from costmodel import files
from costmodel.errors import CostModelError, log
from costmodel.formats.log import ERRORS, Record, parse_record, read_log
from costmodel.measure import Runner
from costmodel.schedule.sketch import Schedule


class Journal:
    """The records of one log, kept in memory only if `path` is None. Open it inside `files.claimed`."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.records: list[Record] = []
        if path and path.exists():
            _mend(path)
            self.records = list(read_log(path))

    def measure(self, schedules: Sequence[Schedule], runner: Runner) -> list[Record]:
        """Time the schedules. Each record is on disk before the runner is asked for the next."""
        records: list[Record] = []
        results = iter(runner(schedules) if schedules else ())
        try:
            for schedule, result in zip(schedules, results):
                records.append(Record.of(schedule, result.costs, result.error, result.seconds))
                self.append(records[-1])
                if result.error:
                    log.warning("A trial failed (%s): %.300s", ERRORS[min(result.error, 8)], result.message)
        finally:
            getattr(results, "close", int)()
        if len(records) < len(schedules):
            raise CostModelError(
                f"The runner gave {len(records)} measurements for {len(schedules)} schedules. It must yield one for "
                "each, with an error code where it failed."
            )
        return records

    def append(self, record: Record) -> None:
        if self.path:
            with files.resumable(self.path), open(self.path, "ab", buffering=0) as file:
                size, line = file.tell(), (record.to_json() + "\n").encode()
                try:
                    while line:
                        line = line[file.write(line) :]
                    os.fsync(file.fileno())
                except OSError:
                    with suppress(OSError):
                        file.truncate(size)
                    raise
        self.records.append(record)


def _mend(path: Path) -> None:
    """Make a log safe to append to: plain UTF-8 that ends with a whole line."""
    data = files.read_bytes(path)
    if data.startswith((b"\x1f\x8b", b"\xfd7zXZ")):
        raise CostModelError(f"{path}: cannot add to a compressed log. Decompress it, or choose another folder.")
    if files.encoding_of(data) == "utf-16":
        files.write(path, data := files.read_text(path).encode())
    tail = data[data.rfind(b"\n") + 1 :]
    if not tail:
        return
    with files.resumable(path), open(path, "r+b", buffering=0) as file:
        if _is_torn(tail):
            log.warning("%s: the last line was cut short by an interruption; that trial will be made again.", path)
            file.truncate(len(data) - len(tail))
        else:
            file.seek(0, os.SEEK_END)
            file.write(b"\n")


def _is_torn(line: bytes) -> bool:
    """It starts as a record does, or is the zeros that a power cut leaves, but does not parse."""
    try:
        parse_record(line.decode("utf-8-sig", "replace"))
    except CostModelError:
        return b'{"i": '.startswith(line.rstrip(b"\0")[:6])
    return False
