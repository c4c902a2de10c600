"""A model without its weights."""

import importlib
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
from jaxtyping import Array, Bool, Float

from costmodel.config import Config
from costmodel.features.core.compiling import kept
from costmodel.features.sets import Features

Weights = dict[str, Array]
"""A network's arrays by path. In a model, each has a leading axis over the ensemble's members."""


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


class Design(NamedTuple):
    """All of a model but its weights: what XLA compiles for."""

    features: Features
    network: Architecture

    def fresh(self, seed: int) -> Weights:
        """One member's initial weights."""
        return _networks().fresh(self.features.names, self.network, seed)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        found = kept(
            ("shapes", self), lambda: msgspec.json.encode(_networks().shapes(self.features.names, self.network))
        )
        return msgspec.json.decode(found, type=dict[str, tuple[int, ...]])

    def member(self, weights: Weights) -> Any:
        return _networks().restored(self.features.names, self.network, weights)

    def scores(
        self, weights: Weights, rows: Float[Array, "N S column"], mask: Bool[Array, "N S"]
    ) -> Float[Array, "member N"]:
        members = [
            self.member({name: array[n] for name, array in weights.items()}) for n in range(self.network.members)
        ]
        return jnp.stack([jax.vmap(member)(rows, mask) for member in members])


def _networks() -> Any:
    """Flax is slow to import, and a command that finds its traces on disk does without it."""
    return importlib.import_module("costmodel.model.network")
