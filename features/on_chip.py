"""The `on_chip` set: the peak bytes that a schedule's tiles need in each explicit memory of an NPU, on every row.

The peaks come from the graph's tiling analysis, not from the tables, so they travel in the machine's description.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from costmodel.errors import CostModelError
from costmodel.features.core.nests import Nests, slog
from costmodel.hardware.description import Hardware
from costmodel.npu.sketches import FEATURE_NAMES as NAMES
from costmodel.npu.sketches import OnChip, on_chip
from costmodel.schedule.sketch import Sketch, Structure

KEY = "on_chip"


def memories(sketch: Sketch, hardware: object) -> OnChip:
    if not isinstance(hardware, Hardware) or hardware.kind != "npu":
        raise CostModelError(
            "The `on_chip` features need a chip with explicit memories. Give one, as in --hardware cloud."
        )
    return _memories(sketch.structure, hardware)


@lru_cache(maxsize=256)
def _memories(structure: Structure, hardware: Hardware) -> OnChip:
    return on_chip(Sketch(*structure), hardware)


def extract(nests: Nests, machine: Mapping[str, Any]) -> Float[Array, "10 S N"]:
    if KEY not in machine or nests.knobs is None:
        raise CostModelError("The `on_chip` features are computed for one sketch at a time. Score each sketch apart.")
    return jnp.broadcast_to(slog(machine[KEY].peaks(nests.knobs.T)).T[:, None], (len(NAMES), *nests.extent.shape[1:]))
