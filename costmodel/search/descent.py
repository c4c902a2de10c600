"""The jitted part of the gradient search: many starts of one sketch climb the score together, in log-tile space.

Divisibility is a constraint on the step. Each start is given a line through the lattice of valid tilings, and steps
along it the way that its gradient rises, so every point that is scored is a real schedule. Broken limits are a penalty,
whose gradient leads back inside. After each step the best points so far become the starts.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from costmodel.features.nest import Nests
from costmodel.features.sets import Machine
from costmodel.model.model import Design, Weights
from costmodel.schedule.tables import Tables
from costmodel.search.lattice import Lattice

STARTS, STEPS, MOVES, REMEMBERED = 32, 3, 2, 512
_PENALTY = 100.0


class Planes(NamedTuple):
    """Extra constraints, made linear at the first start: the margins are `offset + slope @ places`."""

    offset: Float[Array, " margin"]
    slope: Float[Array, "margin K"]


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


class Plan(NamedTuple):
    """Where a descent starts, and all of its random numbers."""

    knobs: Float[Array, "N K"]
    places: Float[Array, "N K"]
    starts: Int[Array, ""]  # the rows that are not padding
    steps: Int[Array, ""]
    moves: Float[Array, "step N move K"]
    ranks: Int[Array, "step N"]  # which of the best points so far each row steps from
    visited: Int[Array, " V"]  # fingerprints of points to avoid


class _Front(NamedTuple):
    """The best points so far, best first."""

    value: Float[Array, " N"]
    places: Float[Array, "N K"]
    slope: Float[Array, "N K"]


def fingerprint(knobs: Any) -> Any:
    """A hash of each row of knobs, which padding with ones leaves alone."""
    factors = np.random.default_rng(0).integers(2**31, size=knobs.shape[-1]).astype(np.int32)
    return ((knobs.astype(np.int32) - 1) * factors).sum(-1, dtype=np.int32)


def descend(
    design: Design, weights: Weights, machine: Machine, tables: Tables, lattice: Lattice, planes: Planes, plan: Plan
) -> tuple[Trail, Float[Array, "column S N"]]:
    """Score the starts, then take `steps - 1` steps. Returns the trail, and the features of its last points."""

    def merit(knobs: Array) -> tuple[Array, tuple[Array, Assessed]]:
        assessed, margins = assess(design, weights, machine, tables, knobs)
        value = assessed.score + _PENALTY * jnp.minimum(margins, 0).sum(0)
        return value.sum(), (value, assessed)

    def step(number: Array, state: tuple[_Front, Trail, Array, Array]) -> tuple[_Front, Trail, Array, Array]:
        front, trail, visited, _ = state
        ranks = plan.ranks[number] % (front.value > -jnp.inf).sum().clip(1)
        knobs, places = _steepest(lattice, front.places[ranks], front.slope[ranks], plan.moves[number], visited)
        knobs, places = jnp.where(number, knobs, plan.knobs), jnp.where(number, places, plan.places)
        gradient, (value, assessed) = jax.grad(merit, has_aux=True)(knobs)
        margins = planes.offset + (planes.slope * places[:, None]).sum(2)
        value += _PENALTY * jnp.minimum(margins, 0).sum(1)
        slope = gradient * jnp.maximum(knobs, 1) * np.log(2).item()
        slope += _PENALTY * jnp.where(margins[..., None] < 0, planes.slope, 0).sum(1)

        row = jnp.arange(STARTS)
        earlier = (value[:, None] == front.value).any(1) | ((value[:, None] == value) & (row[:, None] > row)).any(1)
        value = jnp.where(earlier | ((number == 0) & (row >= plan.starts)), -jnp.inf, value)
        both = [jnp.concatenate(pair) for pair in zip(front, (value, places, slope))]
        best = jax.lax.top_k(both[0], STARTS)[1]
        trail = Trail(*(each.at[number].set(new) for each, new in zip(trail, (knobs, *assessed[:2]))))
        visited = jax.lax.dynamic_update_slice(visited, fingerprint(knobs), (number * STARTS,))
        return _Front(*(each[best] for each in both)), trail, visited, assessed.columns

    zeros = jnp.zeros((STEPS, *plan.knobs.shape), plan.knobs.dtype)
    front = _Front(zeros[0, :, 0] - jnp.inf, plan.places, zeros[0])
    trail = Trail(zeros, zeros[..., 0], jnp.zeros(zeros.shape[:2], bool))
    visited = jnp.pad(plan.visited, (STEPS * STARTS, 0), constant_values=-1)
    columns = jnp.zeros((len(design.features.names), tables.extent.shape[1], STARTS), zeros.dtype)
    return jax.lax.fori_loop(0, plan.steps, step, (front, trail, visited, columns))[1::2]


def _steepest(lattice: Lattice, places: Array, slope: Array, moves: Array, visited: Array) -> tuple[Array, Array]:
    """Of each row's moves, once rounded, the one along which the score rises fastest and that leads somewhere new."""
    knobs, ends = lattice.nearest((places[:, None] + moves).reshape(-1, places.shape[1]), jnp)
    change = ends.reshape(moves.shape) - places[:, None]
    rise = (change * slope[:, None]).sum(2) * jax.lax.rsqrt((change**2).sum(2) + 1e-6)
    prints, row = fingerprint(knobs).reshape(rise.shape), jnp.arange(len(places))
    rise = jnp.where((prints[..., None] == visited).any(2), -jnp.inf, rise)
    for _ in range(2):  # rows that step from one point would often take one step, so later rows give way
        taken = prints[row, rise.argmax(1)]
        rise = jnp.where(((prints[..., None] == taken) & (row < row[:, None, None])).any(2), -jnp.inf, rise)
    chosen = rise.argmax(1) + MOVES * row
    return knobs[chosen], ends[chosen]


@cache
def compiled(function: Callable[..., Any], brief: bool) -> Any:
    """Jitted, with `design` static.

    A search runs for less time than XLA would spend on optimising it, so that is cut down, or if `brief` left out.
    """
    quick = {
        "xla_cpu_use_fusion_emitters": False,
        "xla_backend_optimization_level": 0 if brief else 1,
        "xla_llvm_disable_expensive_passes": True,
    }
    options = quick if jax.default_backend() == "cpu" else {}
    for name, value in list(options.items()):
        try:
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
        except jax.errors.JaxRuntimeError:  # this release of XLA lacks the option
            del options[name]
    return jax.jit(function, static_argnums=0, compiler_options=options)
