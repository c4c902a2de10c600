"""The shipped losses. They have Rax's signature, and compare only within a row of `[task, record]`.

A label is a throughput relative to the task's best, so `-log(label)` is a log time.
"""

from typing import Protocol

import jax.numpy as jnp
import rax
from jaxtyping import Array, Bool, Float

Lists = Float[Array, "task record"]
Mask = Bool[Array, "task record"]

_CLEAR = 0.2
"""The log time ratio from which a pair counts in full; closer pairs are mostly noise."""


class Loss(Protocol):
    def __call__(self, scores: Lists, labels: Lists, *, where: Mask) -> Array: ...


def _clarity(scores: Array, labels: Array, **_: object) -> Array:
    gap = jnp.abs(labels[..., :, None] - labels[..., None, :])
    return jnp.minimum(gap / _CLEAR, 1.0).reshape(*labels.shape[:-1], -1)


def logistic(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """Mean of `w * log(1 + exp(slower's score - faster's))` over pairs, with `w = min(1, log time ratio / 0.2)`."""
    return rax.pairwise_logistic_loss(scores, jnp.log(labels), where=where, lambdaweight_fn=_clarity)


def hinge(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """Mean of `w * max(0, 1 + slower's score - faster's)` over pairs."""
    return rax.pairwise_hinge_loss(scores, jnp.log(labels), where=where, lambdaweight_fn=_clarity)


def lambdarank(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """The logistic loss, with each pair weighted by its effect on the discounted gain. The row's best has gain 1."""
    gains = jnp.where(where, labels / jnp.max(labels, -1, keepdims=True, where=where, initial=1e-36), 0.0)
    return rax.pairwise_logistic_loss(scores, gains, where=where, lambdaweight_fn=rax.dcg2_lambdaweight)


def listwise(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """ListMLE: the negative log likelihood of the true order, for each record."""
    return rax.listmle_loss(scores, labels, where=where) / scores.shape[-1]


def regression(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """Mean squared error of the score against minus the log time, up to a constant for each task."""
    count = jnp.maximum(where.sum(-1, keepdims=True, dtype=scores.dtype), 1)
    error = jnp.where(where, scores - jnp.log(labels), 0.0)
    return jnp.sum(jnp.where(where, error - error.sum(-1, keepdims=True) / count, 0.0) ** 2) / count.sum()


LOSSES: dict[str, Loss] = {loss.__name__: loss for loss in (logistic, hinge, lambdarank, listwise, regression)}
