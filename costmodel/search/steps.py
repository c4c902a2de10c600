"""The jitted part of a search: a block of one sketch's schedules is scored, moved, rounded and made distinct.

Moves are in log-tile space, and every point that is scored is a real schedule. There are two rules. A *descent* moves
each row along its own gradient, all knobs at once, which takes a random start to a good region in a few steps. In
*evolution*, the rows of one owner are mutations of the best that any of them has reached, which finds the peak.
"""

import math
from collections.abc import Callable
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

ROWS, STEPS, MOVES, SLOTS = 128, 4, 3, 1 << 16
"""A block's schedules; its steps in one call; the random moves that a row is offered; the size of a table of hashes."""
_MOMENTUM = 0.5
_STEEPEST = 0.3
"""A steeper slope, in score for each doubling of a tile, is mostly the side of a cliff, and does not last a step."""
_SLACK = 0.6
"""How far a descending row's real place may lie from its rounded one."""

Scorer = Callable[[Float[Array, "N K"]], Scored]
Gradient = Callable[[Scorer, Float[Array, "N K"]], tuple[Float[Array, "N K"], Scored]]


class Block(NamedTuple):
    """The rows that are scored next, and what earlier steps left. `best` is the score at `origin`, by owner."""

    knobs: Float[Array, "N K"]
    places: Float[Array, "N K"]
    origin: Float[Array, "N K"]
    best: Float[Array, " N"]
    momentum: Float[Array, "N K"]
    seen: Bool[Array, " slot"]


class Draws(NamedTuple):
    """A call's random numbers. Evolution copies the splits marked `crossed` from the row `donor`."""

    moves: Float[Array, "step N move K"]
    rate: Float[Array, " step"]
    owner: Int[Array, " N"]
    donor: Int[Array, "step N"]
    crossed: Bool[Array, "step N K"]
    salt: Int[Array, " K"]


class Penalty(NamedTuple):
    """What the user's constraints take from each row's score, and its gradient."""

    value: Float[Array, " N"]
    slope: Float[Array, "N K"]


class Trail(NamedTuple):
    """Every row that was scored. A `score` is lowered by any penalties, which a `valid` row has none of."""

    knobs: Any
    score: Any
    valid: Any


def exact_gradient(scorer: Scorer, knobs: Float[Array, "N K"]) -> tuple[Float[Array, "N K"], Scored]:
    return jax.grad(lambda knobs: ((scored := scorer(knobs)).penalised.sum(), scored), has_aux=True)(knobs)


def slots(knobs: Any, salt: Any) -> Any:
    """A hash of each row of knobs, which padding with ones leaves alone."""
    mixed = ((knobs.astype(np.int32) - 1) * salt[None, : knobs.shape[1]]).sum(1, dtype=np.int32)
    return (mixed >> 12) & (SLOTS - 1)


def advance(
    design: Design,
    gradient: Gradient | None,
    weights: Weights,
    machine: Machine,
    tables: SketchTables,
    lattice: Lattice,
    block: Block,
    draws: Draws,
    penalty: Penalty,
    span: Int[Array, " 2"],
) -> tuple[Block, Trail, Scored]:
    """Take the steps in `range(*span)`: of descent if there is a `gradient`, else of evolution.

    Returns the block, the trail, and all about the last rows that were scored. `penalty` holds for the first step.
    """

    def scorer(knobs: Array) -> Scored:
        return evaluate(design, weights, machine, tables, knobs.T)

    def step(number: Array, state: tuple[Block, Trail, Scored]) -> tuple[Block, Trail, Scored]:
        block, trail, _ = state
        slope, scored = gradient(scorer, block.knobs) if gradient else (None, scorer(block.knobs))
        score = scored.penalised - penalty.value
        found = (block.knobs, score, scored.valid & (penalty.value == 0))
        trail = Trail(*(old.at[number].set(new) for old, new in zip(trail, found)))
        block = block._replace(seen=block.seen.at[slots(block.knobs, draws.salt)].set(True))
        if slope is None:
            block, moves = _bred(block, score, draws, number)
        else:
            block = _descended(block, slope - penalty.slope, draws.rate[number], tables.program.knobs)
            moves = draws.moves[number].at[:, 0].set(0.0)
        return _first_new(block, lattice, moves, draws.salt), trail, scored

    shape = (len(draws.rate), *block.knobs.shape)
    trail = Trail(jnp.zeros(shape, jnp.float32), jnp.zeros(shape[:2], jnp.float32), jnp.zeros(shape[:2], bool))
    blank = jax.eval_shape(partial(evaluate, design), weights, machine, tables, block.knobs.T)
    return jax.lax.fori_loop(span[0], span[1], step, (block, trail, optax.tree_utils.tree_zeros_like(blank)))


def _descended(block: Block, slope: Array, rate: Array, knobs: Array) -> Block:
    """Move each row's real place by `rate` doublings a knob, as a root mean square, along its smoothed gradient."""
    slope = jnp.nan_to_num(slope * jnp.maximum(block.knobs, 1) * math.log(2)).clip(-_STEEPEST, _STEEPEST)
    momentum = _MOMENTUM * block.momentum + slope
    length = jnp.sqrt((momentum**2).sum(1, keepdims=True) / jnp.float32(jnp.maximum(knobs, 1))) + 1e-9
    origin = block.places + (block.origin - block.places).clip(-_SLACK, _SLACK) + rate * momentum / length
    return block._replace(origin=jnp.maximum(origin, -0.2), momentum=momentum)


def _bred(block: Block, score: Array, draws: Draws, number: Array) -> tuple[Block, Array]:
    """Start each row from the best of its owner's, and offer it mutations and a crossover. A tie moves on."""
    kin = jnp.where(draws.owner[None] == draws.owner[:, None], score[None], -jnp.inf)
    gains = kin.max(1) >= block.best
    origin = jnp.where(gains[:, None], block.places[kin.argmax(1)], block.origin)
    crossed, moves = draws.crossed[number], draws.moves[number]
    first = jnp.where(crossed.any(1, keepdims=True), origin[draws.donor[number]] - origin, moves[:, 0])
    first = jnp.where(crossed | ~crossed.any(1, keepdims=True), first, 0.0)
    return block._replace(origin=origin, best=jnp.maximum(kin.max(1), block.best)), moves.at[:, 0].set(first)


def _first_new(block: Block, lattice: Lattice, moves: Array, salt: Array) -> Block:
    """Give each row the first of its moves that, once rounded, leads where no other row is or has been."""
    knobs, places = lattice.nearest((block.origin[:, None] + moves).reshape(-1, moves.shape[2]), jnp)
    slot, row = slots(knobs, salt).reshape(moves.shape[:2]), jnp.arange(len(moves))
    stale = block.seen[slot]
    for _ in range(MOVES - 1):  # where two rows would meet, the later gives way
        taken = slot[row, stale.argmin(1)]
        stale |= ((slot[..., None] == taken[None, None]) & (row[None, None] < row[:, None, None])).any(2)
    chosen = MOVES * row + jnp.where(stale.all(1), MOVES - 1, stale.argmin(1))
    return block._replace(knobs=knobs[chosen], places=places[chosen])
