"""Splits that a schedule may as well have with the length 1, since a loop of extent 1 changes nothing.

A tiling structure that has such a split can stand in for the structure that lacks it, so one lowering serves both.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from costmodel.schedule.choices import FUSED, Choices, FamilyChoices
from costmodel.schedule.sketch import Structure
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
        unsplit: The structure without it.
        knob: The number of its knob.
        stage: The number of its stage, after all the steps.
        position: The position of its inner loop among that stage's loops.
    """

    unsplit: Structure
    knob: int
    stage: int
    position: int


def optional_splits(structure: Structure, others: Container[Structure]) -> Iterator[OptionalSplit]:
    """The optional splits without which a structure is one of the `others`.

    The step after such a split may move its inner loop further in.
    """
    steps = structure.steps
    for number, step in enumerate(steps):
        if not (isinstance(step, Split) and step.lengths == (None,) and step.inner_to_outer):
            continue
        later = steps[number + 1 :]
        if later and _only_moves_inner_loop(later[0], step):
            later = later[1:]
        stage_number = _number_if_left_alone(step.stage, later)
        earlier = steps[:number]
        unsplit = structure._replace(steps=earlier + later)
        if stage_number is None or unsplit not in others:
            continue
        stage = State(structure.graph, steps).stages[stage_number]
        division = stage.relations[-1]
        # A split changes the indices of a fused loop, and drops a pragma, whatever its length.
        if division.whole.parts is None and division.whole.unroll is None:
            knob = sum(map(knob_count, earlier))
            yield OptionalSplit(unsplit, knob, stage_number, stage.loops.index(division.parts[-1]))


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
