"""One optimiser step, for one member of an ensemble."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from costmodel.datasets.batches import Batch
from costmodel.model.design import Design, Weights
from costmodel.model.network import Network
from costmodel.training.losses import LOSSES

_WARM_UP, _FINAL_RATE = 0.05, 0.02
_STATISTICS = ("mean", "scale")
_CONSTANTS = "analytic.adjustment"


class Rates(NamedTuple):
    """Settings that are data, so that changing one compiles nothing. `Training` explains them."""

    learning_rate: Any
    weight_decay: Any
    steps: Any
    noise: Any
    sharpness: Any
    calibration: Any


def adamw(learning_rate: Any, weight_decay: Any, steps: Any) -> optax.GradientTransformation:
    """AdamW on clipped gradients, with a warm-up and a cosine schedule. Only kernels decay. The arguments may be
    traced, so that changing one compiles nothing."""
    warm_up, cosine = optax.linear_schedule(0, 1, 1), optax.cosine_decay_schedule(1, 1, _FINAL_RATE)
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(
            lambda step: learning_rate * warm_up((step + 1.0) / (_WARM_UP * steps)) * cosine(step / steps),
            weight_decay=weight_decay,
            mask=lambda weights: {name: name.endswith("kernel") for name in weights},
        ),
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def step(
    design: Design,
    loss: str,
    mix_tasks: bool,
    weights: Weights,
    anchor: Weights,
    state: optax.OptState,
    batch: Batch,
    rates: Rates,
    seed: Array,
) -> tuple[Weights, optax.OptState, Array]:
    """The new weights, the optimiser's new state, and the loss before the step. Weights decay towards `anchor`."""

    def judged(scores: Array, timed: bool) -> Array:
        unit = batch.gap if timed else 1.0  # a score that is a log time must be sharper where the times lie closer
        lists = (
            scores / unit * (1 if loss == "regression" else rates.sharpness),
            batch.log_times / unit,
            batch.present,
        )
        value = LOSSES[loss](*(array.reshape(1, -1) if mix_tasks else array for array in lists))
        if timed:  # a rank loss leaves the scale free; this ties the score to minus the log of the time in seconds
            error = optax.huber_loss(-scores, batch.log_times + batch.log_best, delta=0.5)
            value += rates.calibration * jnp.mean(error, where=batch.present)
        return value

    def member(weights: Weights, frozen: tuple[str, ...]) -> Network:
        return design.member({name: jax.lax.stop_gradient(w) if name in frozen else w for name, w in weights.items()})

    def objective(weights: Weights) -> Array:
        rows, timed = batch.rows, _CONSTANTS in weights
        value = jnp.zeros(())
        if timed:  # the constants are fitted as if there were no network, so they keep their meaning
            alone = partial(member(weights, _STATISTICS).log_time, corrected=False)
            value += judged(-jax.vmap(jax.vmap(alone))(rows, batch.stores), timed)
        if design.network.depth or not timed:
            # One draw for each task, shared by its records: the ranking must not hang on a column's exact level.
            noise = rates.noise * jax.random.normal(jax.random.key(seed), (len(rows), rows.shape[-1]))
            network = member(weights, (*_STATISTICS, _CONSTANTS))
            value += judged(jax.vmap(jax.vmap(network, in_axes=(0, 0, None)))(rows, batch.stores, noise), timed)
        return value

    value, gradient = jax.value_and_grad(objective)(weights)
    updates, state = adamw(*rates[:3]).update(gradient, state, optax.tree_utils.tree_sub(weights, anchor))
    return optax.apply_updates(weights, updates), state, value
