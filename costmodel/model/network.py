"""The Flax network: one small MLP applied to every store, pooled into a score."""

import itertools
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import msgspec
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float

from costmodel.config import Config
from costmodel.model.analytic import CYCLES, AnalyticModel

_PRECISION = (
    jax.lax.Precision.HIGHEST
)  # a GPU would otherwise multiply in 19 bits, and scores would depend on the device
_FARTHEST = 8.0
_LEAST_SECONDS = 1e-10


class Architecture(Config, frozen=True, kw_only=True):
    """`pooling` says what a store's output is.

    "sum": a part of the score. "time": the logarithm of a part of the time. "residual": a vector, summed over the
    stores and passed through two residual layers, as in TenSet. "analytic": the logarithms of factors on the analytic
    model's time for that store, one for each kind of work; `depth = 0` leaves the analytic model alone.
    """

    width: Annotated[int, msgspec.Meta(ge=1, le=8192)] = 128
    depth: Annotated[int, msgspec.Meta(ge=0, le=64)] = 2
    pooling: Literal["sum", "time", "residual", "analytic"] = "sum"
    members: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1


class Statistic(nnx.Variable):
    """Stored with the model, and never trained."""


class Network(nnx.Module):
    """Scores one schedule from its stores' features; higher is faster."""

    def __init__(self, columns: list[str], shape: Architecture, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int, **options: nnx.Initializer) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, precision=_PRECISION, rngs=rngs, **options)  # type: ignore[arg-type]

        sizes = [len(columns)] + [shape.width] * shape.depth
        physical = shape.pooling == "analytic"
        self.pooling = shape.pooling
        self.mean, self.scale = Statistic(jnp.zeros(len(columns))), Statistic(jnp.ones(len(columns)))
        self.layers = nnx.List([linear(a, b) for a, b in itertools.pairwise(sizes)])
        self.residual = nnx.List([linear(sizes[-1], sizes[-1]) for _ in range(2 * (shape.pooling == "residual"))])
        self.analytic = AnalyticModel(columns) if physical else None
        if physical:  # it starts as the analytic model, with every factor at 1
            self.output = (
                linear(sizes[-1], 1 + len(CYCLES), kernel_init=nnx.initializers.zeros) if shape.depth else None
            )
        else:
            self.output = linear(sizes[-1], 1)

    def hidden(self, row: Float[Array, " column"], noise: ArrayLike = 0.0) -> Float[Array, " width"]:
        hidden = jnp.clip((row - self.mean[...]) * self.scale[...] + noise, -_FARTHEST, _FARTHEST)
        for layer in self.layers:
            hidden = jax.nn.relu(layer(hidden))
        return hidden

    def seconds(
        self, row: Float[Array, " column"], noise: ArrayLike = 0.0, corrected: bool = True
    ) -> Float[Array, " constant"]:
        """One store's time for each kind of work."""
        assert self.analytic is not None
        seconds = self.analytic.seconds(row)
        if self.output is None or not corrected:
            return seconds
        factor = self.output(self.hidden(row, noise))
        return seconds * jnp.exp(jnp.clip(factor[0] + factor[1:], -_FARTHEST, _FARTHEST))

    def log_time(
        self, rows: Float[Array, "column S"], mask: Bool[Array, " S"], noise: ArrayLike = 0.0, corrected: bool = True
    ) -> Float[Array, ""]:
        seconds = jax.vmap(lambda row: self.seconds(row, noise, corrected).sum(), in_axes=1)(rows)
        return jnp.log(jnp.where(mask, seconds, 0.0).sum() + _LEAST_SECONDS)

    def __call__(
        self, rows: Float[Array, "column S"], mask: Bool[Array, " S"], noise: ArrayLike = 0.0
    ) -> Float[Array, ""]:
        if self.analytic is not None:
            return -self.log_time(rows, mask, noise)
        assert self.output is not None
        hidden = jax.vmap(self.hidden, in_axes=(1, None))(rows, noise)
        if self.pooling == "residual":
            pooled = jnp.where(mask[:, None], hidden, 0.0).sum(0)
            for layer in self.residual:
                pooled += jax.nn.relu(layer(pooled))
            return self.output(pooled)[0]
        parts = self.output(hidden)[:, 0]
        if self.pooling == "sum":
            return jnp.where(mask, parts, 0.0).sum()
        return -jax.nn.logsumexp(jnp.where(mask, parts, -1e4))
