"""One optimiser step, for one member of an ensemble."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from costmodel.datasets.batches import Batch
from costmodel.features.blocks.operator import GENERATIONS
from costmodel.model.analytic.costs import log_adjustment
from costmodel.model.design import Design
from costmodel.model.networks.state import Weights
from costmodel.support import plugins, traces
from costmodel.support.errors import CostModelError
from costmodel.training.losses import LOSSES, UNSCALED_LABELS, UNSCALED_SCORES
from costmodel.training.recipe import TIME_LOSS

_WARM_UP_SHARE = 0.05
_FINAL_RATE_SHARE = 0.02
_LARGEST_EXPONENT = 80
"""`exp` of minus this is still a normal float32."""
_ANALYTIC_CONSTANTS = "analytic.adjustment"


class StepFault(IntEnum):
    """The first value of a step that was NaN or infinite, in the order in which they are computed."""

    NONE = 0
    SCORES = 1
    LOSS = 2
    GRADIENT = 3
    UPDATE = 4


class StepOutcome(NamedTuple):
    """The loss before a step, and the step's `StepFault`."""

    loss: Array
    fault: Array


class Hyperparameters(NamedTuple):
    """The settings that a step takes as data, so that changing one compiles nothing. `Training` explains them."""

    learning_rate: np.float32
    weight_decay: np.float32
    steps: np.float32
    noise: np.float32
    generation_dropout: np.float32
    sharpness: np.float32
    calibration: np.float32
    cost_shrinkage: np.float32
    shrinkage: np.float32
    evenness: np.float32
    huber_delta: np.float32


def adamw(learning_rate: ArrayLike, weight_decay: ArrayLike, steps: ArrayLike) -> optax.GradientTransformation:
    """AdamW on clipped gradients, with a warm-up and a cosine schedule. Only kernels decay.

    The arguments may be traced, so that changing one compiles nothing.
    """
    warm_up = optax.linear_schedule(0, 1, 1)
    cosine = optax.cosine_decay_schedule(1, 1, _FINAL_RATE_SHARE)

    def schedule(count: Array) -> Array:
        return learning_rate * warm_up((count + 1) / (_WARM_UP_SHARE * steps)) * cosine(count / steps)

    def kernels(weights: Weights) -> dict[str, bool]:
        return {name: name.endswith("kernel") for name in weights}

    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=weight_decay, mask=kernels))


class Learner(NamedTuple):
    """What a step is compiled for. `loss` and `optimizer` are shipped ones' names, or the labels of traced parts."""

    design: Design
    loss: str
    optimizer: str | None
    mix_tasks: bool
    penalises_factors: bool = False

    def transformation(self, settings: Hyperparameters) -> optax.GradientTransformationExtraArgs:
        """The researcher's optimiser, or else AdamW."""
        if self.optimizer:
            optimizer = plugins.part("optimizer", self.optimizer)
        else:
            optimizer = adamw(settings.learning_rate, settings.weight_decay, settings.steps)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise CostModelError(
                f"The optimizer {optimizer!r:.60} is not one of Optax's. Give one such as optax.adamw(3e-3)."
            )
        return optax.with_extra_args_support(optimizer)

    def parameters(self, weights: Weights) -> Weights:
        """The weights that are trained."""
        return {name: weights[name] for name in self.design.skeleton.trained}

    def loss_of(self, scores: Float[Array, "task record"], batch: Batch, settings: Hyperparameters) -> Array:
        """The loss of a batch's scores.

        A score that is minus a log time must rank more sharply where the times lie closer, and be true to scale.
        """
        where = jnp.asarray(batch.where)
        if self.loss == TIME_LOSS:
            return _time_loss(scores, batch, settings) / settings.huber_delta
        sharpness = 1.0 if self.loss in UNSCALED_SCORES else settings.sharpness
        labels = jnp.asarray(batch.labels)
        if not self.design.network.timed:
            if self.loss in LOSSES:  # a researcher's loss gets the scores as they are
                scores = scores * sharpness
            return self._list_loss(scores, labels, where)
        if self.loss not in UNSCALED_LABELS:
            log_times = -jnp.log(labels)
            labels = jnp.exp(-jnp.minimum(log_times / batch.gap, _LARGEST_EXPONENT))
        ranking = self._list_loss(scores * sharpness / batch.gap, labels, where)
        return ranking + settings.calibration * _time_loss(scores, batch, settings)

    def _list_loss(self, scores: Array, labels: Array, where: Array) -> Array:
        if self.mix_tasks:
            scores, labels, where = (array.reshape(1, -1) for array in (scores, labels, where))
        loss = LOSSES.get(self.loss) or plugins.part("loss", self.loss)
        with _calling("loss", self.loss):
            value = jnp.asarray(loss(scores, labels, where=where))
        if value.shape:
            raise CostModelError(
                f"The loss {plugins.name_in(self.loss)!r} returns the shape {value.shape}. It must return one number, "
                "of shape (): take the mean where `where` is true."
            )
        return value


def _time_loss(scores: Float[Array, "task record"], batch: Batch, settings: Hyperparameters) -> Array:
    """The mean Huber loss of scores that stand for minus the logarithm of the seconds."""
    where = jnp.asarray(batch.where)
    errors = optax.huber_loss(-scores, jnp.log(batch.best) - jnp.log(batch.labels), delta=settings.huber_delta)
    return jnp.sum(errors, where=where) / jnp.maximum(where.sum(dtype=errors.dtype), 1)


def _without_some_generations(
    rows: Float[Array, "task record S column"], design: Design, share: ArrayLike, key: Array
) -> Array:
    """The rows, with the flags of a GPU's generation cleared in this share of the tasks."""
    is_flag = np.isin(design.features.names, [f"operator.{name}" for name in GENERATIONS])
    if not is_flag.any():
        return rows
    is_dropped = jax.random.bernoulli(key, share, (len(rows), 1, 1, 1))
    return jnp.where(is_dropped & is_flag[None, None, None], 0.0, rows)


@partial(jax.jit, static_argnums=0)
def fresh_state(learner: Learner, weights: Weights, settings: Hyperparameters) -> optax.OptState:
    """The optimiser's state before the first step."""
    with _calling("optimizer", learner.optimizer or "adamw"):
        return learner.transformation(settings).init(learner.parameters(weights))


@partial(jax.jit, static_argnums=0)
def take_step(
    learner: Learner,
    weights: Weights,
    anchor: Weights,
    state: optax.OptState,
    batch: Batch,
    settings: Hyperparameters,
    seed: Array,
) -> tuple[Weights, optax.OptState, StepOutcome]:
    """The new weights, the optimiser's new state, and how the step went. AdamW's weights decay towards `anchor`."""
    design = learner.design
    network = design.network
    key = jax.random.key(seed)
    tasks, records = batch.labels.shape
    all_rows = jnp.asarray(batch.rows)
    all_rows = _without_some_generations(all_rows, design, settings.generation_dropout, jax.random.fold_in(key, 2))
    all_masks = jnp.asarray(batch.mask)
    # One draw for each task, shared by its records: the ranking must not hang on a column's exact level.
    noise = settings.noise * jax.random.normal(key, (tasks, all_rows.shape[-1]))
    dropout_keys = jax.random.split(jax.random.fold_in(key, 1), (tasks, records)) if network.module else None

    def log_time(weights: Weights, rows: Array, mask: Array, noise: ArrayLike = 0.0, corrected: bool = True) -> Array:
        """A rank loss fits the time before its bounds, so that a bound hides no error in the order."""
        mlp = design.mlp(weights)
        unbounded = mlp.log_time(rows, mask, noise, corrected)
        return mlp.bounded(unbounded, rows) if learner.loss == TIME_LOSS else unbounded

    def analytic_scores(weights: Weights) -> Array:
        return -jax.vmap(jax.vmap(partial(log_time, weights, corrected=False)))(all_rows, all_masks)

    def network_scores(weights: Weights) -> Array:
        def score(key: Array | None, rows: Array, mask: Array, noise: Array) -> Array:
            if network.timed:
                return -log_time(weights, rows, mask, noise)
            return design.member(weights, key)(rows, mask, noise)

        of_task = jax.vmap(score, (0, 0, 0, None))
        return jax.vmap(of_task)(dropout_keys, all_rows, all_masks, noise)

    def penalty_on_factors(weights: Weights) -> Array:
        mlp = design.mlp(weights)
        of_record = jax.vmap(mlp.log_factors, (0, None))
        factors = jax.vmap(jax.vmap(of_record, (0, None)))(all_rows, noise)
        penalties = settings.shrinkage * jnp.mean(factors**2, -1) + settings.evenness * jnp.var(factors, -1)
        return jnp.mean(penalties, where=all_masks)

    def objective(parameters: Weights) -> tuple[Array, Array]:
        current = weights | parameters
        loss = jnp.zeros(())
        if network.timed:  # the constants are fitted as if there were no network, so that they keep their meaning
            scores = analytic_scores(current)
            loss += learner.loss_of(scores, batch, settings)
            log_factors = log_adjustment(jnp.asarray(current[_ANALYTIC_CONSTANTS]))
            loss += settings.cost_shrinkage * jnp.mean(log_factors**2)
            current[_ANALYTIC_CONSTANTS] = jax.lax.stop_gradient(current[_ANALYTIC_CONSTANTS])
        if network.depth or not network.timed:
            scores = network_scores(current)
            loss += learner.loss_of(scores, batch, settings)
        if network.depth and network.timed and learner.penalises_factors:
            loss += penalty_on_factors(current)
        return loss, scores

    parameters = learner.parameters(weights)
    (loss, scores), gradient = jax.value_and_grad(objective, has_aux=True)(parameters)
    decaying = parameters if learner.optimizer else optax.tree_utils.tree_sub(parameters, learner.parameters(anchor))
    with _calling("optimizer", learner.optimizer or "adamw"):
        updates, state = learner.transformation(settings).update(
            gradient, state, decaying, value=loss, grad=gradient, value_fn=lambda trial: objective(trial)[0]
        )
        parameters = optax.apply_updates(parameters, updates)
    loss_gradient = () if learner.loss in (*LOSSES, TIME_LOSS) else jax.grad(learner.loss_of)(scores, batch, settings)
    checked = {
        StepFault.NONE: (),
        StepFault.SCORES: scores,
        StepFault.LOSS: (loss, loss_gradient),
        StepFault.GRADIENT: gradient,
        StepFault.UPDATE: parameters,
    }
    fault = jnp.argmax(jnp.stack([~_all_finite(checked[each]) for each in StepFault]))
    return weights | parameters, state, StepOutcome(loss, fault)


def _all_finite(arrays: PyTree[Array]) -> Array:
    return jnp.all(jnp.array([jnp.isfinite(array).all() for array in jax.tree.leaves(arrays)], bool))


@contextmanager
def _calling(kind: str, label: str) -> Iterator[None]:
    """Call a loss or an optimiser. Rax and Optax need JAX's standard promotion, even where strict is in force."""
    is_shipped = plugins.name_in(label) == label
    scope = plugins.blamed if is_shipped else traces.calling
    with scope(kind, label), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
