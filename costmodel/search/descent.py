"""The jitted part of the gradient search: many starts of one sketch climb the score together, in log-tile space.

Divisibility is a constraint on the step. Each start is offered a few lines through the lattice of valid tilings, and
takes the one along which its gradient rises most, so every point that is scored is a real schedule. A start moves only
if that gains. Broken limits are a penalty, whose gradient leads back inside.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from costmodel.features.sets import Machine
from costmodel.lowering.tabulation.tabulate import SketchTables
from costmodel.model.design import Design, Weights
from costmodel.model.model import Scored, evaluate
from costmodel.schedule.lattice import Lattice

STARTS, STEPS, MOVES, REMEMBERED = 32, 4, 8, 512
_PENALTY = 100.0
_STEEPEST = 0.5
"""A steeper slope, in score for each doubling of a tile, is mostly the side of a cliff, and does not last a whole
step."""
_NOISE = 0.15


class Tangents(NamedTuple):
    """Extra constraints, made linear at the first start: the margins are `offset + slope @ places`."""

    offset: Float[Array, " margin"]
    slope: Float[Array, "margin K"]


class Trail(NamedTuple):
    """Every point that was scored."""

    knobs: Float[Array, "step N K"]
    score: Float[Array, "step N"]
    valid: Bool[Array, "step N"]


class Steps(NamedTuple):
    """A descent's random numbers. Near a peak the moves that gain are the flat ones, so `damping` rises over a
    search."""

    ranks: Any  # [step, N] which start each row steps from, counted from the best
    moves: Any  # [step, N, move, K]
    noise: Any  # [step, N, move] standard normal
    damping: Any


class Descent(NamedTuple):
    knobs: Float[Array, "N K"]
    places: Float[Array, "N K"]
    starts: Int[Array, ""]  # the rows that are not padding
    length: Int[Array, ""]  # the steps, with the scoring of the starts as the first
    steps: Steps
    visited: Int[Array, " V"]  # fingerprints of points to avoid


class _Front(NamedTuple):
    """Where each start has got to."""

    value: Float[Array, " N"]
    places: Float[Array, "N K"]
    slope: Float[Array, "N K"]
    outside: Bool[Array, " N"]


def fingerprint(knobs: Any) -> Any:
    """A hash of each row of knobs, which padding with ones leaves alone."""
    factors = np.random.default_rng(0).integers(2**31, size=knobs.shape[-1]).astype(np.int32)
    return ((knobs.astype(np.int32) - 1) * factors[None]).sum(-1, dtype=np.int32)


def descend(
    design: Design,
    weights: Weights,
    machine: Machine,
    tables: SketchTables,
    lattice: Lattice,
    tangents: Tangents,
    plan: Descent,
) -> tuple[Trail, Scored]:
    """Score the starts, then take `length - 1` steps. Returns the trail, and all about its last points."""

    def merit(knobs: Array) -> tuple[Array, tuple[Array, Scored]]:
        scored = evaluate(design, weights, machine, tables, knobs.T)
        value = scored.score + _PENALTY * jnp.minimum(scored.margins, 0).sum(1)
        return value.sum(), (value, scored)

    def step(number: Array, state: tuple[_Front, Trail, Array, Scored]) -> tuple[_Front, Trail, Array, Scored]:
        front, trail, visited, _ = state
        row, steps = jnp.arange(STARTS), Steps._make([*(each[number] for each in plan.steps[:3]), plan.steps.damping])
        owner = jnp.where(number, jnp.argsort(-front.value)[steps.ranks], row)
        knobs, places = _steepest(lattice, _Front(*(each[owner] for each in front)), steps, visited)
        knobs, places = jnp.where(number, knobs, plan.knobs), jnp.where(number, places, plan.places)
        gradient, (value, scored) = jax.grad(merit, has_aux=True)(knobs)
        margins = tangents.offset[None] + (tangents.slope[None] * places[:, None]).sum(2)
        value += _PENALTY * jnp.minimum(margins, 0).sum(1)
        slope = jnp.nan_to_num(gradient, posinf=0, neginf=0) * jnp.maximum(knobs, 1) * np.log(2).item()
        slope += _PENALTY * jnp.where(margins[..., None] < 0, tangents.slope[None], 0).sum(1)

        reached = _Front(value, places, slope, value < scored.score)
        own = jnp.where((owner[None] == row[:, None]) & (row < plan.starts)[:, None], value[None], -jnp.inf)
        best, gains = own.argmax(1), own.max(1) >= front.value - 1e-6
        moved = (
            jnp.where(gains.reshape(-1, *[1] * (old.ndim - 1)), new[best], old)
            for new, old in zip(reached[1:], front[1:])
        )
        front = _Front(jnp.maximum(own.max(1), front.value), *moved)
        trail = Trail(*(each.at[number].set(new) for each, new in zip(trail, (knobs, scored.score, scored.valid))))
        visited = jax.lax.dynamic_update_slice(visited, fingerprint(knobs), (number * STARTS,))
        return front, trail, visited, scored

    zeros = jnp.zeros((STEPS, *plan.knobs.shape), plan.knobs.dtype)
    front = _Front(zeros[0, :, 0] - jnp.inf, plan.places, zeros[0], jnp.zeros(STARTS, bool))
    trail = Trail(zeros, zeros[..., 0], jnp.zeros(zeros.shape[:2], bool))
    visited = jnp.pad(plan.visited, (STEPS * STARTS, 0), constant_values=-1)
    blank = optax.tree_utils.tree_zeros_like(
        jax.eval_shape(partial(evaluate, design), weights, machine, tables, plan.knobs.T)
    )
    return jax.lax.fori_loop(0, plan.length, step, (front, trail, visited, blank))[1::2]


def _steepest(lattice: Lattice, front: _Front, steps: Steps, visited: Array) -> tuple[Array, Array]:
    """Choose each row's move: of those that lead somewhere new once rounded, the one along which its slope rises
    most.
    """
    places, slope = front.places, front.slope[:, None]
    straight = front.outside[:, None, None] & (jnp.arange(MOVES) == 0)[None, :, None]  # back inside the limits
    moves = jnp.where(straight, slope / (jnp.abs(slope).max(2, keepdims=True) + 1e-9), steps.moves)
    knobs, ends = lattice.nearest((places[:, None] + moves).reshape(-1, places.shape[1]), jnp)
    change = ends.reshape(steps.moves.shape) - places[:, None]
    change *= jax.lax.rsqrt((change**2).sum(2, keepdims=True) + 1e-6)
    rise = (change * slope.clip(-_STEEPEST, _STEEPEST) - steps.damping * jnp.abs(change * slope)).sum(2)
    rise += steps.noise * jnp.minimum(rise.std(1, keepdims=True), _NOISE)
    rise = jnp.where(front.outside[:, None], (change * slope).sum(2), rise)
    prints, row = fingerprint(knobs).reshape(rise.shape), jnp.arange(len(places))
    rise = jnp.where((prints[..., None] == visited[None, None]).any(2), -jnp.inf, rise)
    for _ in range(2):  # rows that step from one point would often take one step, so later rows give way
        taken = prints[row, rise.argmax(1)]
        rise = jnp.where(
            ((prints[..., None] == taken[None, None]) & (row[None, None] < row[:, None, None])).any(2), -jnp.inf, rise
        )
    chosen = rise.argmax(1) + MOVES * row
    return knobs[chosen], ends[chosen]
