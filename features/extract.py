"""Features and GPU-limit margins of sketches, as functions of their knobs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from costmodel.features.batching import HardwareLike, Sketches, first, machine_of, over_knobs, quickly_compiled
from costmodel.features.nest import Nests
from costmodel.features.sets import Features, Machine
from costmodel.schedule.tables import Tables

Rows = tuple[Float[Array, "N S column"], Bool[Array, "N S"], Bool[Array, " N"]]
"""Features, zero in padding; which stores are real; which schedules are within the target's limits."""


def _rows(features: Features, machine: Machine, tables: Tables, knobs: Float[Array, "knob N"]) -> Rows:
    nests = Nests(tables, knobs)
    columns = jnp.where(nests.mask, features.extract(nests, machine), 0.0)
    return columns.T, jnp.broadcast_to(nests.mask, columns.shape[1:]).T, nests.valid


def _rows_of_schedules(features: Features, machine: Machine, stacked: Tables) -> Rows:
    found = jax.vmap(lambda tables: _rows(features, machine, tables, jnp.ones((1, 1))))(stacked)
    return jax.tree.map(lambda array: array[:, 0], found)


rows = jax.jit(_rows, static_argnums=0)
rows_from_host = quickly_compiled(_rows)
rows_of_schedules = quickly_compiled(_rows_of_schedules)
"""The same for a stack of tables that have their knobs folded in."""


def extract_features(
    sketch: Sketches,
    knobs: ArrayLike | Sequence[Any],
    sets: str | Sequence[str] = "ansor",
    hardware: HardwareLike = None,
    **options: int,
) -> tuple[Float[Array, "... S column"], Bool[Array, "... S"]]:
    """Per-store features and the store mask, for real-valued knobs. Composes with `jit`, `vmap`, `grad` and `jacfwd`.

    `options` are `buffers` and `cache_line`. `feature_names` names the columns.
    """
    kernel = partial(rows, features_named(sets, **options), machine_of(hardware, first(sketch).target))
    return over_knobs(kernel, sketch, knobs)[:2]


def feature_names(sets: str | Sequence[str] = "ansor", **options: int) -> list[str]:
    """The columns of these feature sets, in order."""
    return features_named(sets, **options).names


def features_named(sets: str | Sequence[str], **options: Any) -> Features:
    """Names may be listed, or joined by commas or plus signs."""
    text = sets if isinstance(sets, str) else ",".join(sets)
    return Features(sets=tuple(name.strip() for name in text.replace("+", ",").split(",")), **options)


@jax.jit
def limit_margins(tables: Tables, knobs: Float[Array, "knob N"]) -> Float[Array, "N 6"]:
    return Nests(tables, knobs).margins.T


def margins(sketch: Sketches, knobs: ArrayLike | Sequence[Any]) -> Float[Array, "... 6"]:
    """Differentiable `log2(limit / use)`, negative where a GPU limit is broken, and 1 on a CPU.

    In order: threads a block, shared bytes, local bytes, vector bytes, virtual threads, and agreement of thread bindings.
    """
    return over_knobs(limit_margins, sketch, knobs)
