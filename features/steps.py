"""The `steps` set, which TLP reads: a row for each of a schedule's steps, with its kind and its numbers."""

from functools import lru_cache
from typing import get_args

import jax.numpy as jnp
import msgspec
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from costmodel.features.core.nests import slog
from costmodel.hardware.description import Hardware
from costmodel.lowering.tabulation.tables import SCOPES
from costmodel.schedule.sketch import Sketch, Structure
from costmodel.schedule.steps import AUTO_UNROLL, Split, Step, unroll_depth

_KINDS = get_args(Step)
_STEPS, _NUMBERS = 40, 10
"""Later steps, and a step's later numbers, are cut off, as in TLP."""
NAMES = [*(kind.__struct_config__.tag for kind in _KINDS), *(f"number_{n}" for n in range(_NUMBERS))]


@lru_cache(maxsize=256)
def of_sketch(structure: Structure, _: Hardware) -> Partial:
    numbers, knob, count = np.zeros((_STEPS, len(NAMES)), np.float32), np.full((_STEPS, len(NAMES)), -1, np.int32), 0
    extents = Sketch(*structure).state.notes
    for row, step in enumerate(structure.steps[:_STEPS]):
        numbers[row, _KINDS.index(type(step))] = 1
        step = msgspec.structs.replace(step, extent=extents.get(row, 0)) if type(step) is Split else step
        values = [each for field in msgspec.structs.astuple(step) for each in _numbers(field)]
        for column, value in enumerate(values, len(_KINDS)):
            if column < len(NAMES):
                numbers[row, column], knob[row, column] = (0, count) if value is None else (value, -1)
            count += value is None
    return Partial(_rows, numbers, knob)


def _numbers(field: object) -> tuple[int | None, ...]:
    """The numbers in one field of a step, with None for a knob."""
    if isinstance(field, str):
        return (None if field == AUTO_UNROLL else SCOPES.index(field) if field in SCOPES else unroll_depth(field) or 0,)
    return field if isinstance(field, tuple) else (field,)  # type: ignore[return-value]


def _rows(
    numbers: Float[Array, "step column"], knob: Int[Array, "step column"], knobs: Float[Array, "knob N"]
) -> Float[Array, "N step column"]:
    return slog(jnp.where(knob[None] >= 0, knobs.T[:, knob], numbers[None]))
