"""Grouping a log's lines by sketch without parsing them, which would take most of the time."""

import re
from typing import NamedTuple

import msgspec
import numpy as np

from costmodel.formats.log import Record
from costmodel.schedule.steps import AUTO_UNROLL, Split, Step, knob_count, open_knobs

_NUMBER, _LENGTH = r"(?:0|[1-9][0-9]{0,11})", r"[1-9][0-9]{0,8}"
_NUMBERS = re.compile(
    rf'\["((?:SP|PR)", ?[0-9]+, ?[0-9]+), ?'
    rf'({_NUMBER}, ?\[{_LENGTH}(?:, ?{_LENGTH})*(?=\])|"{re.escape(AUTO_UNROLL)}(?:0|{_LENGTH})(?="))'
)
_NO_DIGITS = str.maketrans("", "", "0123456789")


def cut(text: str) -> tuple[str, str, str]:
    """A line as its skeleton, its splits' notes and lengths with its unroll depths, and its result.

    Lines with equal skeletons are one sketch of one task: if one is well formed up to its result, all are.
    """
    task, mark, result = text.rpartition('"r":')
    parts = _NUMBERS.split(task)
    numbers = ",".join(parts[2::3])
    parts[2::3] = [""] * (len(parts) // 3)
    return "\n".join(parts) + numbers.translate(_NO_DIGITS), numbers, "{" + mark + result


class Columns(NamedTuple):
    """The numbers of a group's lines: `knobs` is `[line, knob]`, and `notes` `[line, split]`.

    `splits` gives each split's column by its step's number.
    """

    steps: tuple[Step, ...]
    knobs: np.ndarray
    notes: np.ndarray
    splits: dict[int, int]


def columns(first: Record, numbers: list[str]) -> Columns | None:
    """Decode what `cut` took out of a group, given its first line parsed in full. None if the two do not agree."""
    text = ",".join(filter(None, numbers)).replace(f'"{AUTO_UNROLL}', "").replace("[", "")
    table = np.array(msgspec.json.decode(f"[{text}]"), np.int64).reshape(len(numbers), -1)
    steps, knobs = open_knobs(first.steps)
    is_note, splits = list[bool](), dict[int, int]()
    for number, step in enumerate(steps):
        if type(step) is Split:
            splits[number] = len(splits)
            is_note.append(True)
        is_note += [False] * knob_count(step)
    if len(is_note) != table.shape[1]:
        return None
    noted = np.array(is_note, bool)
    found = table[:, ~noted]
    return Columns(steps, found, table[:, noted], splits) if found[0].tolist() == knobs else None
