"""A model without its weights."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from costmodel.features.core.compiling import kept
from costmodel.features.sets import Features
from costmodel.model.networks.architecture import Architecture
from costmodel.model.networks.state import Weights, flat

if TYPE_CHECKING:
    from costmodel.model.networks.mlp import Network
    from costmodel.model.networks.own import OwnNetwork
    from costmodel.model.networks.skeleton import Skeleton


class Design(NamedTuple):
    """All of a model but its weights: what XLA compiles for.

    Flax is slow to import, and a command that finds its traces on disk does without it. So the methods import it late.
    """

    features: Features
    network: Architecture

    @property
    def parts(self) -> tuple[str, ...]:
        """The labels of the researcher's parts that it uses."""
        return self.features.parts + self.network.parts

    @property
    def skeleton(self) -> "Skeleton":
        from costmodel.model.networks.skeleton import skeleton_of

        return skeleton_of(tuple(self.features.names), self.network)

    def fresh(self, seed: int) -> Weights:
        """One member's initial weights."""
        from costmodel.model.networks.skeleton import initial_weights

        return initial_weights(self.features.names, self.network, seed)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array of one member."""

        def find() -> dict[str, tuple[int, ...]]:
            return {name: tuple(array.shape) for name, array in flat(self.skeleton.state).items()}

        return find() if self.parts else kept(("shapes", self), find)

    def by_member(self, weights: Weights) -> list[Weights]:
        """Each member's own weights."""
        return [{name: array[n] for name, array in weights.items()} for n in range(self.network.members)]

    def member(self, weights: Weights, key: Array | None = None) -> "Network | OwnNetwork":
        """One member's NNX module. It is in training mode if there is a random `key`."""
        return self.skeleton.merged(weights, key)

    def mlp(self, weights: Weights) -> "Network":
        """One member of a design that has no `module`. Only such a network has an analytic part."""
        return cast("Network", self.member(weights))

    def scores(
        self, weights: Weights, rows: Float[Array, "N S column"], mask: Bool[Array, "N S"]
    ) -> Float[Array, "member N"]:
        """Each member's score of each schedule."""
        score = self.scorer(rows, mask)
        return jnp.stack([score(own) for own in self.by_member(weights)])

    def scorer(
        self, rows: Float[Array, "N S column"], mask: Bool[Array, "N S"]
    ) -> Callable[[Weights], Float[Array, " N"]]:
        """The function from one member's weights to its scores of these schedules."""
        if self.network.parts:
            from costmodel.model.networks.identity import check_unchanged

            check_unchanged(self.skeleton, str(self.network.module))

        def score(own: Weights, rows: Array, mask: Array) -> Array:
            return self.member(own)(rows, mask)

        return lambda own: jax.vmap(score, in_axes=(None, 0, 0))(own, rows, mask)

    def identified(self) -> "Design":
        """This design with a researcher's network under the label of what it computes at present."""
        if not self.network.parts:
            return self
        from costmodel.model.networks.identity import identified

        return Design(self.features, identified(self.features.names, self.network))

    def current(self) -> "Design":
        """This design with the definitions that this process has of its parts."""
        network = self.network
        if network.parts:
            from costmodel.model.networks.identity import identified_for_file

            network = identified_for_file(self.features.names, network)
        own_sets = tuple(each.current() for each in self.features.own or ())
        return Design(self.features.changed(own=own_sets), network)
