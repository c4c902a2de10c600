"""Splits that a schedule may as well have with the length 1, since a loop of extent 1 changes nothing.

A tiling structure that has such a split can stand in for the structure that lacks it, so one lowering serves both.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from costmodel.schedule.choices import FUSED, Choices, FamilyChoices
from costmodel.schedule.state import State
from costmodel.schedule.steps import (
    Annotation,
    CacheWrite,
    ComputeInline,
    Fuse,
    Reorder,
    Rfactor,
    Split,
    Step,
    knob_count,
)


class OptionalSplit(NamedTuple):
    """A split by one knob, on which no other step depends.

    Attributes:
        other_steps: The structure's steps without it.
        knob: The number of its knob.
        stage: The number of its stage, after all the steps.
        position: The position of its inner loop among that stage's loops.
    """

    other_steps: tuple[Step, ...]
    knob: int
    stage: int
    position: int


def optional_splits(state: State) -> Iterator[OptionalSplit]:
    """The optional splits among a state's steps. The step after one may move its inner loop further in."""
    steps = tuple(state.steps)
    for number, step in enumerate(steps):
        if not (isinstance(step, Split) and step.lengths == (None,) and step.inner_to_outer):
            continue
        later = steps[number + 1 :]
        if later and _only_moves_inner_loop(later[0], step):
            later = later[1:]
        stage_number = _number_if_left_alone(step.stage, later)
        if stage_number is None:
            continue
        stage = state.stages[stage_number]
        division = stage.relations[-1]
        # A split changes the indices of a fused loop, and drops a pragma, whatever its length.
        if division.whole.parts is None and division.whole.unroll is None:
            earlier = steps[:number]
            knob = sum(map(knob_count, earlier))
            yield OptionalSplit(earlier + later, knob, stage_number, stage.loops.index(division.parts[-1]))


def _only_moves_inner_loop(step: Step, split: Split) -> bool:
    if not (isinstance(step, Reorder) and step.stage == split.stage):
        return False
    inner = split.loop + 1
    others = [loop for loop in step.order if loop != inner]
    return others == sorted(others) and step.order.index(inner) >= inner


def _number_if_left_alone(stage: int, steps: Sequence[Step]) -> int | None:
    """A stage's number after some steps. None if any of them may name the stage, or an earlier step."""
    for step in steps:
        if step.stage == stage or not isinstance(step, (Split, Reorder, Fuse, ComputeInline, Rfactor, CacheWrite)):
            return None
        if isinstance(step, (Rfactor, CacheWrite)) and step.stage < stage:
            stage += 1
    return stage


def with_unit_loop(choices: dict[int, FamilyChoices], split: OptionalSplit) -> list[FamilyChoices]:
    """Each stage's choices, restated for the structure that has the split."""
    restated = []
    for number, (host, outside, pragma, depth, kinds) in choices.items():
        inside_unit_loop = (host == split.stage) & (outside > split.position)
        if number == split.stage:
            lies_in_fusion = (kinds[split.position : split.position + 1] == FUSED).any(0)
            kinds = np.insert(kinds, split.position, np.where(lies_in_fusion, FUSED, Annotation.SERIAL), axis=0)
            pragma = pragma + (pragma >= split.position)
        restated.append(Choices(host, outside + inside_unit_loop, pragma, depth, kinds))
    return restated
