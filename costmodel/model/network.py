"""The Flax network: one small MLP applied to every store, pooled into a score."""

import itertools
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float

from costmodel.model.analytic import CYCLES, AnalyticModel
from costmodel.model.design import Architecture

_PRECISION = (
    jax.lax.Precision.HIGHEST
)  # a GPU would otherwise multiply in 19 bits, and scores would depend on the device
_FARTHEST = 8.0
_LEAST_SECONDS = 1e-10


def _clipped(x: Array) -> Array:
    """`jnp.clip` shares a tie's slope between its sides, which makes its gradient several times as slow."""
    return jnp.where(jnp.abs(x) > _FARTHEST, jnp.sign(x) * _FARTHEST, x)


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
        hidden = _clipped((row - self.mean[...]) * self.scale[...] + noise)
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
        return seconds * jnp.exp(_clipped(factor[0] + factor[1:]))

    def log_time(
        self, rows: Float[Array, "S column"], mask: Bool[Array, " S"], noise: ArrayLike = 0.0, corrected: bool = True
    ) -> Float[Array, ""]:
        seconds = jax.vmap(lambda row: self.seconds(row, noise, corrected).sum())(rows)
        return jnp.log(jnp.where(mask, seconds, 0.0).sum() + _LEAST_SECONDS)

    def __call__(
        self, rows: Float[Array, "S column"], mask: Bool[Array, " S"], noise: ArrayLike = 0.0
    ) -> Float[Array, ""]:
        if self.analytic is not None:
            return -self.log_time(rows, mask, noise)
        assert self.output is not None
        hidden = jax.vmap(self.hidden, in_axes=(0, None))(rows, noise)
        if self.pooling == "residual":
            pooled = jnp.where(mask[:, None], hidden, 0.0).sum(0)
            for layer in self.residual:
                pooled += jax.nn.relu(layer(pooled))
            return self.output(pooled)[0]
        parts = self.output(hidden)[:, 0]
        if self.pooling == "sum":
            return jnp.where(mask, parts, 0.0).sum()
        return -jax.nn.logsumexp(jnp.where(mask, parts, -1e4))


def fresh(columns: list[str], shape: Architecture, seed: int) -> dict[str, Array]:
    """A new network's arrays, by path."""
    return _flat(nnx.state(Network(columns, shape, nnx.Rngs(seed))))


def shapes(columns: list[str], shape: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in _flat(_skeleton(tuple(columns), shape)[1]).items()}


def restored(columns: list[str], shape: Architecture, weights: dict[str, Array]) -> Network:
    graph, state = _skeleton(tuple(columns), shape)
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), [weights[name] for name in _flat(state)]))


@lru_cache(maxsize=64)
def _skeleton(columns: tuple[str, ...], shape: Architecture) -> tuple[Any, Any]:
    return nnx.split(nnx.eval_shape(lambda: Network(list(columns), shape, nnx.Rngs(0))))


def _flat(state: Any) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(state)
    return {".".join(str(part.key) for part in path if hasattr(part, "key")): leaf for path, leaf in leaves}
