"""The shipped losses. They have Rax's signature, and compare only within a row of `[task, record]`.

A label is a throughput relative to the task's best, so `-log(label)` is a log time.
"""

import math
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
import rax
from jaxtyping import Array, Bool, Float

Lists = Float[Array, "task record"]
Mask = Bool[Array, "task record"]

_FULL_WEIGHT_GAP = 0.2
"""The log time ratio from which a pair counts in full. Closer pairs are mostly noise."""
_WEIGHT_OF_SLOW_PAIRS = 0.1
_LEAST_WEIGHT = 1e-6


class Loss(Protocol):
    """A loss over lists of records, of which those count where `where` is true."""

    def __call__(self, scores: Lists, labels: Lists, *, where: Mask) -> Array: ...


def _gap_weights(log_labels: Lists) -> Float[Array, "task record record"]:
    """Each pair's weight, which grows with the gap between its log times."""
    gaps = jnp.abs(log_labels[..., :, None] - log_labels[..., None, :])
    return jnp.minimum(gaps / _FULL_WEIGHT_GAP, 1.0)


def _gap_lambdaweight(scores: Array, log_labels: Array, **unused: Array | None) -> Array:
    """The same weights, in the form that Rax takes."""
    return _gap_weights(log_labels).reshape(*log_labels.shape[:-1], -1)


def _gain(labels: Array) -> Array:
    """`2 ** label - 1`, without losing the digits of a small label."""
    return jnp.expm1(labels * math.log(2))


def logistic(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """The mean of `w * log(1 + exp(slower's score - faster's))` over pairs, with `w = min(1, log time ratio / 0.2)`."""
    return rax.pairwise_logistic_loss(scores, jnp.log(labels), where=where, lambdaweight_fn=_gap_lambdaweight)


def top_heavy(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """The weighted mean of `logistic`'s terms, in which a pair's weight is `w * (0.1 + the faster one's label)`.

    A tuner runs only the few best schedules, so it matters most that those are in order.
    """
    is_pair = where[:, :, None] & where[:, None, :]
    first_is_faster = labels[:, :, None] > labels[:, None, :]
    weights = jnp.where(is_pair & first_is_faster, _gap_weights(jnp.log(labels)), 0.0)
    weights *= _WEIGHT_OF_SLOW_PAIRS + labels[:, :, None]
    terms = jax.nn.softplus(scores[:, None, :] - scores[:, :, None])
    return jnp.sum(weights * terms, where=is_pair) / jnp.maximum(weights.sum(), _LEAST_WEIGHT)


def hinge(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """The mean of `w * max(0, 1 + slower's score - faster's)` over pairs, with `w` as in `logistic`."""
    return rax.pairwise_hinge_loss(scores, jnp.log(labels), where=where, lambdaweight_fn=_gap_lambdaweight)


def lambdarank(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """LambdaRank as TenSet and TLP have it: a list's sum of `w * log2(1 + exp(slower's score - faster's))` over pairs.

    `w` is the change in the list's normalised discounted gain if the pair were swapped. Lists are averaged.
    """
    weights = partial(rax.dcg_lambdaweight, normalize=True, gain_fn=_gain)
    total = rax.pairwise_logistic_loss(scores, labels, where=where, lambdaweight_fn=weights, reduce_fn=jnp.sum)
    lists, records = scores.shape
    return total / (lists * records * math.log(2))  # Rax multiplies each weight by the length of the list


def ndcg2(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """The mean logistic loss over pairs, with LambdaLoss's NDCG-2 weights. Each list's best record has the gain 1."""
    best = jnp.max(labels, -1, keepdims=True, where=where, initial=1e-36)
    gains = jnp.where(where, labels / best, 0.0)
    return rax.pairwise_logistic_loss(scores, gains, where=where, lambdaweight_fn=rax.dcg2_lambdaweight)


def listwise(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """ListMLE: the negative log likelihood of the true order, for each record."""
    return rax.listmle_loss(scores, labels, where=where) / scores.shape[-1]


def regression(scores: Lists, labels: Lists, *, where: Mask) -> Array:
    """The mean squared error of the score against minus the log time, up to a constant for each task."""
    counts = jnp.maximum(where.sum(-1, keepdims=True, dtype=scores.dtype), 1)
    errors = jnp.where(where, scores - jnp.log(labels), 0.0)
    offsets = errors.sum(-1, keepdims=True) / counts
    return jnp.sum(jnp.where(where, errors - offsets, 0.0) ** 2) / counts.sum()


LOSSES: dict[str, Loss] = {
    loss.__name__: loss for loss in (logistic, top_heavy, hinge, lambdarank, ndcg2, listwise, regression)
}

UNSCALED_SCORES = frozenset({regression.__name__})
"""The losses that compare scores with log times, so that a recipe's `sharpness` must not multiply them."""
UNSCALED_LABELS = frozenset({top_heavy.__name__})
"""The losses that weight a pair by what the wrong order would really cost, whatever the task's typical gap."""
