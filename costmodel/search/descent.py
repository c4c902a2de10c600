"""The jitted part of the gradient search: many starts of one sketch climb the score together.

Each step moves a start along its gradient in log-tile space and rounds it onto the lattice of valid tilings, so every
point that is scored is a real schedule. The step is kept if it is better. Its length, and the splits that it leaves
alone, are drawn at random: that is the line search, and what lets equal starts part ways.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from costmodel.features.nest import Nests
from costmodel.features.sets import Machine
from costmodel.model.model import Design, Weights
from costmodel.schedule.tables import Tables
from costmodel.search.lattice import Lattice

STARTS, STEPS = 32, 16
_PENALTY = 100.0
_QUICK = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}


class Planes(NamedTuple):
    """Extra constraints, made linear at each start: the margins are `offset + slope @ places`."""

    offset: Float[Array, "N margin"]
    slope: Float[Array, "N margin K"]


class Trail(NamedTuple):
    """Every point that was scored."""

    knobs: Float[Array, "step N K"]
    score: Float[Array, "step N"]
    valid: Bool[Array, "step N"]


class Assessed(NamedTuple):
    score: Float[Array, " N"]
    valid: Bool[Array, " N"]
    columns: Float[Array, "column S N"]


def assess(
    design: Design, weights: Weights, machine: Machine, tables: Tables, knobs: Float[Array, "N K"]
) -> tuple[Assessed, Array]:
    """The model's verdict, with the features that fine-tuning needs; and the margins `[limit, N]` of a GPU's limits."""
    nests = Nests(tables, knobs.T)
    columns = design.features.extract(nests, machine)
    scores = design.scores(weights, columns, jnp.broadcast_to(nests.mask, columns.shape[1:]))
    return Assessed(scores.mean(0), nests.valid, columns), nests.margins


def descend(
    design: Design, weights: Weights, machine: Machine, tables: Tables, lattice: Lattice, planes: Planes,
    starts: Float[Array, "N K"], luck: Float[Array, "step N K"], steps: Array,
) -> tuple[Trail, Float[Array, "column S N"]]:  # fmt: skip
    """Score the knobs `starts`, then take `steps - 1` steps. Returns the trail, and the features of its last points.

    `luck[0]` holds the starts' places, and each later row the random length of each knob's step.
    """

    def merit(knobs: Array) -> tuple[Array, tuple[Array, Assessed]]:
        assessed, margins = assess(design, weights, machine, tables, knobs)
        value = assessed.score + _PENALTY * jnp.minimum(margins, 0).sum(0)
        return value.sum(), (value, assessed)

    def step(number: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        places, slope, value, trail, _ = state
        knobs, moved = lattice.nearest(places + _move(places, slope, luck[number]), jnp)
        knobs = jnp.where(number, knobs, starts)
        gradient, (new_value, assessed) = jax.grad(merit, has_aux=True)(knobs)
        margins = planes.offset + (planes.slope * moved[:, None]).sum(2)
        new_value += _PENALTY * jnp.minimum(margins, 0).sum(1)
        new_slope = gradient * jnp.maximum(knobs, 1) * jnp.log(2.0)
        new_slope += _PENALTY * jnp.where(margins[..., None] < 0, planes.slope, 0).sum(1)
        trail = Trail(*(each.at[number].set(new) for each, new in zip(trail, (knobs, *assessed[:2]))))
        keep = (new_value >= value)[:, None]
        places, slope = jnp.where(keep, moved, places), jnp.where(keep, new_slope, slope)
        return places, slope, jnp.maximum(new_value, value), trail, assessed.columns

    trail = Trail(jnp.ones_like(luck), jnp.zeros_like(luck[..., 0]), jnp.zeros(luck.shape[:2], bool))
    columns = jnp.zeros((len(design.features.names), tables.extent.shape[1], len(starts)), starts.dtype)
    first = (luck[0], jnp.zeros_like(starts), jnp.full_like(starts[:, 0], -jnp.inf), trail, columns)
    return jax.lax.fori_loop(0, steps, step, first)[-2:]


def _move(places: Array, slope: Array, luck: Array) -> Array:
    return jnp.sign(slope) * luck


@cache
def compiled(function: Callable[..., Any]) -> Any:
    """Jitted, with `design` static. A search runs for less time than XLA would spend optimising it, so that is cut."""
    options = dict(_QUICK) if jax.default_backend() == "cpu" else {}
    for name, value in list(options.items()):
        try:
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
        except jax.errors.JaxRuntimeError:  # this release of XLA lacks the option
            del options[name]
    return jax.jit(function, static_argnums=0, compiler_options=options)
