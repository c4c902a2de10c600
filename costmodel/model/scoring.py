"""The jitted functions from tables and knobs to scores, for every kind of program.

Only the design is static. Weights, machine, tables and knobs are data, so XLA compiles once for each padding bucket.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from costmodel.features.core.compiling import quickly_compiled
from costmodel.features.core.gradients import score_in_chunks
from costmodel.features.core.nests import Machine, stored
from costmodel.features.core.slopes import with_step_slopes
from costmodel.model.design import Design
from costmodel.model.kinds import TABULATED
from costmodel.model.networks.state import Weights
from costmodel.schedule.program import ProgramTables

_PENALTY_PAST_A_LIMIT = 1.0
_AFTER_EVERY_STORE = 2**30


class Scored(NamedTuple):
    """The scores of a batch of N candidates, and what they were computed from."""

    score: Float[Array, " N"]
    """The mean over the ensemble's members."""
    spread: Float[Array, " N"]
    """The standard deviation over them."""
    valid: Bool[Array, " N"]
    """Whether the machine's limits hold."""
    margins: Float[Array, "N limit"]
    rows: Float[Array, "N S column"]
    mask: Bool[Array, "N S"]

    @property
    def penalised(self) -> Float[Array, " N"]:
        """The score, less a penalty past a limit that grows with the excess."""
        excess = -jnp.minimum(self.margins, 0).sum(1)
        return self.score - jnp.where(self.valid, 0.0, _PENALTY_PAST_A_LIMIT + excess)


@partial(jax.jit, static_argnums=0)
def evaluate(
    design: Design,
    weights: Weights,
    machine: Machine,
    tables: ProgramTables,
    knobs: Float[Array, "knob N"] | None = None,
) -> Scored:
    """The whole pipeline: tables and knobs to features, and features to scores."""
    design.features.check_describes(tables.kind)
    candidates = TABULATED[tables.kind].candidates(tables, knobs, machine)
    columns, mask = design.features.extract(candidates.stores, machine)
    if design.network.module and not design.features.by_step:  # a researcher's network may read the stores in order
        order = jnp.argsort(jnp.where(mask, candidates.place, _AFTER_EVERY_STORE), 0)
        columns = jnp.take_along_axis(columns, order[None], 1)
        mask = jnp.take_along_axis(mask, order, 0)
    rows = stored(columns.T)
    scores = design.scores(weights, rows, mask.T)
    spread = jax.lax.stop_gradient(scores).std(0)
    return Scored(scores.mean(0), spread, candidates.valid, candidates.margins.T, rows, mask.T)


def _differentiable(
    pick: Callable[[Scored], Array],
    design: Design,
    weights: Weights,
    machine: Machine,
    tables: ProgramTables,
    knobs: Float[Array, "knob N"],
) -> Float[Array, " N"]:
    """One kind of score, in chunks, and with the slopes of real steps by the machine's counts and capacities."""

    def on(machine: Machine, rest: tuple[Weights, ProgramTables, Array]) -> Array:
        weights, tables, knobs = rest
        shared = (weights, machine, tables)
        return score_in_chunks(lambda shared, chunk: pick(evaluate(design, *shared, chunk)), shared, knobs)

    return with_step_slopes(on, machine, (weights, tables, knobs))


@partial(jax.jit, static_argnums=0)
def scores(
    design: Design, weights: Weights, machine: Machine, tables: ProgramTables, knobs: Float[Array, "knob N"]
) -> Float[Array, " N"]:
    """The scores alone, with a gradient that stays quick for a large batch."""
    return _differentiable(lambda scored: scored.score, design, weights, machine, tables, knobs)


@partial(jax.jit, static_argnums=0)
def penalised_scores(
    design: Design, weights: Weights, machine: Machine, tables: ProgramTables, knobs: Float[Array, "knob N"]
) -> Float[Array, " N"]:
    """The same, less a penalty where a limit is broken."""
    return _differentiable(lambda scored: scored.penalised, design, weights, machine, tables, knobs)


@partial(jax.jit, static_argnums=0)
def spreads(
    design: Design, weights: Weights, machine: Machine, tables: ProgramTables, knobs: Float[Array, "knob N"]
) -> Float[Array, " N"]:
    """The standard deviation of the members' scores."""
    return evaluate(design, weights, machine, tables, knobs).spread


def _valid_scores(
    design: Design,
    weights: Weights,
    machine: Machine,
    tables: ProgramTables,
    knobs: Float[Array, "knob N"] | None = None,
) -> Float[Array, " N"]:
    """The scores, with -inf where a limit is broken."""
    scored = evaluate(design, weights, machine, tables, knobs)
    return jnp.where(scored.valid, scored.score, -jnp.inf)


valid_scores = jax.jit(_valid_scores, static_argnums=0)
valid_scores_quick_start = quickly_compiled(_valid_scores)


@quickly_compiled
def scores_of_rows(
    design: Design, weights: Weights, rows: Float[Array, "N S column"], mask: Bool[Array, "N S"]
) -> Float[Array, "N member"]:
    """Each member's score of features that have been extracted already. The members share one program."""
    return jax.vmap(design.scorer(rows, mask), out_axes=1)(weights)
