"""The named, versioned feature sets, and the one function that extracts any combination of them."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import msgspec
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from costmodel.config import Config
from costmodel.errors import CostModelError, suggestion
from costmodel.features import ansor, loop_block, on_chip, tir
from costmodel.features.analytic import columns as analytic
from costmodel.features.core.nests import Machine, Nests
from costmodel.hardware.description import Hardware
from costmodel.npu.sketches import FEATURE_NAMES
from costmodel.schedule.sketch import Structure


class Features(Config, frozen=True, kw_only=True):
    """Which columns to extract. `buffers` and `cache_line` (bytes; by default the target's) are options of `ansor`."""

    sets: tuple[str, ...] = ("ansor",)
    buffers: Annotated[int, msgspec.Meta(ge=1, le=64)] = 5
    cache_line: Annotated[int, msgspec.Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        for name in self.sets:
            if name not in SETS:
                raise CostModelError(f"There is no feature set {name!r}. {suggestion(name, SETS)}")
        if not self.sets or len(set(self.sets)) < len(self.sets) or self.buffers < 1 or (self.cache_line or 1) < 1:
            raise CostModelError("Name each feature set once, and give positive sizes.")

    @property
    def names(self) -> list[str]:
        """Column names. Those of every set but `ansor` start with the set's name and a dot."""
        return [(f"{name}." * (name != "ansor")) + column for name in self.sets for column in SETS[name].names(self)]

    @property
    def versions(self) -> dict[str, int]:
        return {name: SETS[name].version for name in self.sets}

    @property
    def needs_hardware(self) -> bool:
        return any(SETS[name].needs_hardware for name in self.sets)

    @property
    def needs_tvm(self) -> bool:
        """True if these columns describe MetaSchedule's candidates, and not sketches."""
        return any(not (SETS[name].extract or SETS[name].of_sketch) for name in self.sets)

    @property
    def of_sketch(self) -> dict[str, Callable[[Structure, Hardware], Partial]]:
        """The sets that are computed from a sketch, and not from its tables."""
        return {name: function for name in self.sets if (function := SETS[name].of_sketch)}

    def extract(self, nests: Nests, machine: Machine) -> tuple[Float[Array, "column S N"], Bool[Array, "S N"]]:
        """The columns, and which rows are real. Padding holds finite numbers that mean nothing."""
        parts, mask = [], jnp.broadcast_to(nests.mask, nests.extent.shape[1:])
        for name in self.sets:
            if name in self.of_sketch:
                if not nests.given and name not in machine:
                    raise CostModelError(f"The `{name}` features take one sketch at a time. Score each sketch apart.")
                rows = nests.given[name] if nests.given else machine[name](nests.knobs)
                parts.append(jnp.broadcast_to(rows.T, (rows.shape[2], *mask.shape)))
            elif extract := SETS[name].extract:
                parts.append(extract(nests, machine, self))
            else:
                raise CostModelError(
                    f"The feature set {name!r} is read off TVM's own modules, so it is only available for "
                    "MetaSchedule's candidates and work folders. Use a model or a set made for Ansor logs."
                )
        return jnp.concatenate(parts), mask


class FeatureSet(NamedTuple):
    """`version` goes up when a column changes its meaning; stored models and data sets record it."""

    version: int
    names: Callable[[Features], Sequence[str]]
    extract: Callable[[Nests, Machine, Features], Array] | None
    needs_hardware: bool = False
    of_sketch: Callable[[Structure, Hardware], Partial] | None = None


SETS = {
    "ansor": FeatureSet(
        1,
        lambda options: ansor.names(options.buffers),
        lambda nests, _, options: ansor.extract(nests, options.buffers, options.cache_line),
    ),
    "loop_block": FeatureSet(1, lambda _: loop_block.NAMES, lambda nests, *_: loop_block.extract(nests)),
    "analytic": FeatureSet(
        1, lambda _: analytic.NAMES, lambda nests, machine, _: analytic.extract(nests, machine), True
    ),
    "on_chip": FeatureSet(1, lambda _: FEATURE_NAMES, None, True, on_chip.of_sketch),
    "metaschedule": FeatureSet(1, lambda _: [str(column) for column in range(164)], None),
    "tir": FeatureSet(1, lambda _: tir.NAMES, None),
}
FROM_TVM = Features(sets=("metaschedule", "tir"))
"""The columns of every MetaSchedule candidate."""
