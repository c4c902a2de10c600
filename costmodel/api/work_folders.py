"""MetaSchedule's work folders need TVM, which is imported only when one is read."""

from pathlib import Path
from typing import Any

from costmodel.datasets.dataset import Dataset
from costmodel.errors import require


def read_work_folder(folder: Path, strict: bool) -> Dataset:
    return require("costmodel.tvm.meta_schedule.datasets", "tvm").read_work_folder(folder, strict)


def describe_record(folder: Path, line: int) -> dict[str, Any]:
    return require("costmodel.tvm.meta_schedule.datasets", "tvm").describe_record(folder, line)
