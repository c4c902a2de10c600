"""Grouping a log's lines by sketch without parsing them, which would take most of the time."""

import itertools
import re
from collections.abc import Hashable
from typing import NamedTuple

import msgspec
import numpy as np

from costmodel.formats.log import LoggedOutcome
from costmodel.schedule.family import Separated
from costmodel.schedule.steps import AUTO_UNROLL, Split, Step, knob_count

_EXTENT = r"(?:0|[1-9][0-9]{0,11})"
_LENGTH = r"[1-9][0-9]{0,8}"
_STEP_HEAD = r'(?:SP|PR)", ?[0-9]+, ?[0-9]+'
_SPLIT_NUMBERS = rf"{_EXTENT}, ?\[{_LENGTH}(?:, ?{_LENGTH})*(?=\])"
_UNROLL_DEPTH = rf'"{re.escape(AUTO_UNROLL)}(?:0|{_LENGTH})(?=")'
_STEP_WITH_NUMBERS = re.compile(rf'\["({_STEP_HEAD}), ?({_SPLIT_NUMBERS}|{_UNROLL_DEPTH})')
_DIGITS = b"0123456789"


class CutLine(NamedTuple):
    """A line's number and text, and what `cut` finds in it."""

    number: int
    text: str
    numbers: str
    """The extents and lengths of its splits, and its unroll depths."""
    result: str


def cut(number: int, text: str) -> tuple[Hashable, CutLine]:
    """Cut a line's numbers and its result out of it, which leaves its skeleton.

    Lines with equal skeletons are one sketch of one task: if one is well formed up to its result, all are.
    """
    task, mark, result = text.rpartition('"r":')
    parts = _STEP_WITH_NUMBERS.split(task)
    numbers = ",".join(parts[2::3])
    del parts[2::3]
    skeleton = "\n".join(parts), numbers.encode().translate(None, delete=_DIGITS)
    return skeleton, CutLine(number, text, numbers, "{" + mark + result)


class SketchLines(NamedTuple):
    """The lines of one sketch, of which only the first has been parsed."""

    task: int
    lines: list[CutLine]
    outcomes: list[LoggedOutcome]
    steps: tuple[Step, ...]
    first_knobs: list[int]
    sketch: Separated

    @property
    def form(self) -> Hashable:
        """What sketches have in common if they differ only in their choices. Their numbers then line up."""
        structure, choices, kept, depths, _ = self.sketch
        return self.task, structure.steps, len(choices), tuple(kept), tuple(depths)


def knobs_of(alike: list[SketchLines]) -> np.ndarray | None:
    """The knobs `[line, knob]` of sketches of one `form`, from the numbers that `cut` took out.

    None if those do not agree with a sketch's first line, or if a split notes another extent than the graph's.
    """
    knob_columns, extent_columns = _columns_of(alike[0].steps)
    width = len(knob_columns) + len(extent_columns)
    if any(_count(each.lines[0].numbers) != width for each in alike):
        return None
    numbers = [line.numbers for each in alike for line in each.lines]
    text = ",".join(filter(None, numbers)).replace(f'"{AUTO_UNROLL}', "").replace("[", "")
    table = np.array(msgspec.json.decode(f"[{text}]"), np.int64).reshape(len(numbers), width)

    knobs = table[:, knob_columns]
    first_rows = np.cumsum([0] + [len(each.lines) for each in alike[:-1]])
    if knobs[first_rows].tolist() != [each.first_knobs for each in alike]:
        return None
    notes = alike[0].sketch.notes
    noted = table[:, [extent_columns[step] for step in notes]]
    return knobs if ((noted == 0) | (noted == list(notes.values()))).all() else None


def _count(numbers: str) -> int:
    return numbers.count(",") + 1 if numbers else 0


def _columns_of(steps: tuple[Step, ...]) -> tuple[list[int], dict[int, int]]:
    """Where the knobs lie among a line's numbers, and where each split's extent does, by the number of its step."""
    columns = itertools.count()
    knobs: list[int] = []
    extents = {}
    for number, step in enumerate(steps):
        if type(step) is Split:
            extents[number] = next(columns)
        knobs += itertools.islice(columns, knob_count(step))
    return knobs, extents
