"""The Flax network: one small MLP applied to every store, pooled into a score."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import msgspec
from flax import nnx
from jaxtyping import Array, Bool, Float

from costmodel.config import Config

_PRECISION = (
    jax.lax.Precision.HIGHEST
)  # a GPU would otherwise multiply in 19 bits, and scores would depend on the device
_FARTHEST = 8.0


class Architecture(Config, frozen=True, kw_only=True):
    """`pooling` says what a store's output is.

    "sum": a part of the score. "time": the logarithm of a part of the time. "residual": a vector, summed over
    the stores and passed through two residual layers, as in TenSet. With `physics`, the output corrects the analytic
    model's time for that store. `depth = 0` leaves the analytic model alone.
    """

    width: Annotated[int, msgspec.Meta(ge=1, le=8192)] = 128
    depth: Annotated[int, msgspec.Meta(ge=0, le=64)] = 2
    pooling: Literal["sum", "time", "residual"] = "sum"
    physics: bool = False
    members: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1


class Statistic(nnx.Variable):
    """Stored with the model, and never trained."""


class Network(nnx.Module):
    """Scores one schedule from its stores' features; higher is faster."""

    def __init__(self, columns: list[str], shape: Architecture, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, precision=_PRECISION, rngs=rngs)

        sizes = [len(columns)] + [shape.width] * shape.depth
        self.pooling = shape.pooling
        self.mean, self.scale = Statistic(jnp.zeros(len(columns))), Statistic(jnp.ones(len(columns)))
        self.layers = nnx.List([linear(a, b) for a, b in zip(sizes, sizes[1:])])
        self.residual = nnx.List([linear(sizes[-1], sizes[-1]) for _ in range(2 * (shape.pooling == "residual"))])
        self.output = linear(sizes[-1], 1)

    def store(self, row: Float[Array, " column"]) -> Float[Array, " width"]:
        hidden = jnp.clip((row - self.mean[...]) * self.scale[...], -_FARTHEST, _FARTHEST)
        for layer in self.layers:
            hidden = jax.nn.relu(layer(hidden))
        return hidden

    def __call__(self, rows: Float[Array, "column S"], mask: Bool[Array, " S"]) -> Float[Array, ""]:
        hidden = jax.vmap(self.store, in_axes=1)(rows)
        if self.pooling == "residual":
            pooled = jnp.where(mask[:, None], hidden, 0.0).sum(0)
            for layer in self.residual:
                pooled += jax.nn.relu(layer(pooled))
            return self.output(pooled)[0]
        parts = self.output(hidden)[:, 0]
        if self.pooling == "sum":
            return jnp.where(mask, parts, 0.0).sum()
        return -jax.nn.logsumexp(jnp.where(mask, parts, -1e4))
