"""Which logs a call reads, what defines their workloads, and how they become data sets."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from costmodel import files
from costmodel.errors import CostModelError, log
from costmodel.files import PathLike
from costmodel.formats.batches import Lowered, lower_logs
from costmodel.formats.catalog import Definitions
from costmodel.hardware import Hardware, load_hardware

if TYPE_CHECKING:
    from costmodel.features.sets import Features
    from costmodel.training.dataset import Dataset

Paths = PathLike | Iterable[PathLike] | None
_LOG_SUFFIXES = (".json", ".log", ".jsonl")
_TVM_WORKLOADS, _TVM_RECORDS = "database_workload.json", "database_tuning_record.json"


class Reading(TypedDict, total=False):
    """The keyword arguments of every function that reads logs, named as the command line's options are."""

    tasks: Any
    """Task pickles, or `Task`s and `Graph`s."""
    workloads: Paths
    lists: Paths
    hardware: PathLike | Hardware | None
    same_machine: bool
    strict: bool


def listed(items: Any) -> list[Any]:
    """None, one thing or several, as a list."""
    if items is None:
        return []
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str | os.PathLike) else [items]


def find_logs(logs: Paths, lists: Paths = None) -> list[str]:
    """Each log once, in the order given. A folder gives, at any depth, its files that are named like logs."""
    found: dict[Path, str] = {}
    for path in [*map(Path, listed(logs)), *(path for each in listed(lists) for path in _read_list(Path(each)))]:
        if not path.exists():
            raise CostModelError(f"{path}: no such file or folder. Check the path.")
        inside = sorted(each for each in path.rglob("*") if _is_log(each, path)) if path.is_dir() else [path]
        if not inside:
            raise CostModelError(
                f"{path}: holds no .json or .log files, plain or compressed. Give a folder of Ansor logs."
            )
        for each in inside:
            each = each.with_name(_TVM_RECORDS) if each.name == _TVM_WORKLOADS else each
            found.setdefault(each.resolve(), str(each))
    if not found:
        raise CostModelError("No logs were given. Name log files or folders, or a file that lists them with --list.")
    return list(found.values())


def _is_log(path: Path, root: Path) -> bool:
    name = path.name.lower().removesuffix(".gz").removesuffix(".xz")
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    diary = path.parent.name == "logs" and (path.parent.parent / _TVM_WORKLOADS).exists()  # MetaSchedule's messages
    return name.endswith(_LOG_SUFFIXES) and not hidden and not diary and path.is_file()


def _read_list(path: Path) -> Iterator[Path]:
    above = Path(os.path.normpath(path.parent / ".."))
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        if (name := line.strip()) and not name.startswith("#"):
            places = [
                folder / each for each in (name, name.strip('"').replace("\\", "/")) for folder in (path.parent, above)
            ]
            existing = next((place for place in places if os.path.exists(place)), None)
            if existing is None:
                raise CostModelError(
                    f"{path}:{number}: {name[:200]} is in neither {path.parent} nor {above}. Correct the line."
                )
            yield existing


class Sources:
    """Making one starts lowering the logs in worker processes, so do it before anything that imports JAX.

    A caller that will not ask for the `analytic` features can save time with `physics=False`.
    """

    def __init__(self, logs: Paths, physics: bool = True, **reading: Unpack[Reading]) -> None:
        for name in reading.keys() - Reading.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {name!r}")
        self.reading = reading
        self.paths = find_logs(logs, reading.get("lists"))
        hardware = reading.get("hardware")
        self.hardware = None if hardware is None else load_hardware(hardware)
        self.definitions = Definitions(listed(reading.get("tasks")), listed(reading.get("workloads")))
        self.work_folders = [Path(path).parent for path in self.paths if Path(path).name == _TVM_RECORDS]
        if 0 < len(self.work_folders) < len(self.paths):
            other = next(path for path in self.paths if Path(path).name != _TVM_RECORDS)
            raise CostModelError(
                f"{self.work_folders[0]} is a MetaSchedule work folder, and {other} is not part of one. Their features "
                f"differ, so give only Ansor logs, or only work folders or their {_TVM_RECORDS}."
            )
        self._lowered: Iterator[Lowered] = lower_logs(
            [] if self.work_folders else self.paths, self.definitions, physics=physics
        )

    def stream(self, features: "Features") -> Iterator["Dataset"]:
        """A data set for each log, in order. It can be read once. Work folders have TVM's features, not these."""
        from costmodel.api.progress import progress
        from costmodel.training.featurizing import Featurizer

        same_machine, strict = self.reading.get("same_machine", False), self.reading.get("strict", False)
        with progress("featurising") as report:
            if self.work_folders:
                from costmodel.tvm.datasets import read_work_folder

                for done, folder in enumerate(self.work_folders, 1):
                    yield read_work_folder(folder, same_machine, strict)
                    report(done, len(self.work_folders), "work folders")
                return
            featurizer = Featurizer(features, self.hardware, same_machine, strict, self.definitions.catalog())
            for done, data in enumerate(featurizer.logs(self._lowered), 1):
                report(done, len(self.paths), "logs")
                yield data

    def dataset(self, features: "Features") -> "Dataset":
        from costmodel.training.dataset import Dataset

        return Dataset.join(list(self.stream(features)))


def report_unusable(data: "Dataset") -> None:
    """Say how many records cannot be learned from or judged by, and why."""
    import numpy as np

    from costmodel.formats.log import describe_errors

    records = data.records
    failed, untimed = records["error"] != 0, (records["error"] == 0) & ~np.isfinite(records["time"])
    for file in np.setdiff1d(records["file"][failed], records["file"][~failed]):
        codes = describe_errors(records["error"][records["file"] == file])
        log.warning(f"{data.files[file]}: every measurement failed ({codes}).")
    parts: Sequence[tuple[int, str]] = (
        (int(failed.sum()), f"failed ({describe_errors(records['error'][failed])})"),
        (int(untimed.sum()), "unmeasured, or timed at zero or less"),
        (int((~failed & ~untimed & ~data.usable).sum()), "without features"),
    )
    left_out = "; ".join(f"{count} {why}" for count, why in parts if count)
    log.info(
        f"{int(data.usable.sum())} of {len(data)} records are usable"
        + (f"; left out: {left_out}." if left_out else ".")
    )
