"""Losses. Each takes scores, log times and a mask, all `[task, record]`, and compares only within a row."""

from collections.abc import Callable

import jax.numpy as jnp
import rax
from jaxtyping import Array, Bool, Float

Lists = Float[Array, "task record"]
Mask = Bool[Array, "task record"]

_CLEAR = 0.2
"""The log time ratio from which a pair counts in full; closer pairs are mostly noise."""


def _clarity(scores: Array, labels: Array, **_: object) -> Array:
    gap = jnp.abs(labels[..., :, None] - labels[..., None, :])
    return jnp.minimum(gap / _CLEAR, 1.0).reshape(*labels.shape[:-1], -1)


def _throughput(log_times: Lists, mask: Mask) -> Lists:
    """Relative to the row's best, in (0, 1]."""
    return jnp.exp(jnp.where(mask, jnp.min(log_times, -1, keepdims=True, where=mask, initial=1e9) - log_times, -1e9))


def logistic(scores: Lists, log_times: Lists, mask: Mask) -> Array:
    """Mean of `w * log(1 + exp(slower's score - faster's))` over pairs, with `w = min(1, log time ratio / 0.2)`."""
    return rax.pairwise_logistic_loss(scores, -log_times, where=mask, lambdaweight_fn=_clarity)


def hinge(scores: Lists, log_times: Lists, mask: Mask) -> Array:
    """Mean of `w * max(0, 1 + slower's score - faster's)` over pairs."""
    return rax.pairwise_hinge_loss(scores, -log_times, where=mask, lambdaweight_fn=_clarity)


def lambdarank(scores: Lists, log_times: Lists, mask: Mask) -> Array:
    """The logistic loss, with each pair weighted by its effect on the discounted gain of relative throughput."""
    return rax.pairwise_logistic_loss(
        scores, _throughput(log_times, mask), where=mask, lambdaweight_fn=rax.dcg2_lambdaweight
    )


def listwise(scores: Lists, log_times: Lists, mask: Mask) -> Array:
    """ListMLE: the negative log likelihood of the true order, a record."""
    return rax.listmle_loss(scores, -log_times, where=mask) / scores.shape[-1]


def regression(scores: Lists, log_times: Lists, mask: Mask) -> Array:
    """Mean squared error of the score against minus the log time, up to a constant for each task."""
    count = jnp.maximum(mask.sum(-1, keepdims=True), 1)
    error = jnp.where(mask, scores + log_times, 0.0)
    return jnp.sum(jnp.where(mask, error - error.sum(-1, keepdims=True) / count, 0.0) ** 2) / count.sum()


LOSSES: dict[str, Callable[[Lists, Lists, Mask], Array]] = {
    loss.__name__: loss for loss in (logistic, hinge, lambdarank, listwise, regression)
}
