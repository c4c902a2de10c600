"""The `on_chip` set: the peak bytes that a schedule's tiles need in each explicit memory of an NPU, on every row."""

from functools import lru_cache
from typing import TYPE_CHECKING

from jax.tree_util import Partial
from jaxtyping import Array, Float

from costmodel.features.core.nests import slog
from costmodel.hardware.description import Hardware
from costmodel.schedule.sketch import Sketch, Structure
from costmodel.support.errors import CostModelError

if TYPE_CHECKING:
    from costmodel.npu.sketches import OnChip


@lru_cache(maxsize=256)
def of_sketch(structure: Structure, hardware: Hardware) -> Partial:
    """The function from a sketch's knobs `[knob, N]` to its columns on this chip."""
    from costmodel.npu.sketches import on_chip  # late, since every command imports this module

    if hardware.kind != "npu":
        raise CostModelError(
            "The `on_chip` features need a chip with explicit memories. Give one, as in --hardware cloud."
        )
    return Partial(_peaks, on_chip(Sketch(*structure), hardware))


def _peaks(chip: "OnChip", knobs: Float[Array, "knob N"]) -> Float[Array, "N 1 column"]:
    return slog(chip.peaks(knobs.T))[:, None]
