"""A model without its weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
from jaxtyping import Array, Bool, Float

from costmodel.features.core.compiling import kept
from costmodel.features.sets import Features
from costmodel.model.architecture import Architecture

Weights = dict[str, Array]
"""A network's arrays by path. In a model, each has a leading axis over the ensemble's members."""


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
    from costmodel.model import network

    return network
