"""A function of valid knobs, extended to real ones by interpolating between the valid knobs around them.

Each length of a split, from the innermost out, lies some fraction of the way from one valid length to the next. Round
up all those whose fraction is above a threshold, and let the threshold run from 1 to 0: the knobs pass through a chain
of valid *corners*, and the weight of each is how long it lasts. This is the Lovász extension. Which lengths are valid
depends on how the inner ones were rounded, so a split of L lengths has a tree of 2^L - 1 such fractions.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from costmodel.schedule.lattice import Group, lattice_of, places_of

_OUTSIDE = 0.1
"""What is lost for each doubling by which a tile lies below 1, or a split's tiles overrun its extent."""


def relaxed(function: Callable[[Array], Array], groups: tuple[Group, ...], knobs: Array | np.ndarray) -> Array:
    """Interpolate `function`, which takes and gives a row for each schedule, at real knobs `[..., knob]`."""
    if not groups:
        return function(jnp.asarray(knobs))
    # Tiles longer than a search would try still divide, so they keep their own values.
    uncapped = tuple(group._replace(caps=(group.extent,) * len(group.caps)) for group in groups)
    points, weights, outside = _corners(uncapped, knobs.reshape(-1, knobs.shape[-1]))
    return (weights * (function(points) - _OUTSIDE * outside)).sum(1).reshape(knobs.shape[:-1])


@partial(jax.jit, static_argnums=0)
def _corners(
    groups: tuple[Group, ...], knobs: Float[Array, "N K"]
) -> tuple[Float[Array, "N corner K"], Float[Array, "N corner"], Float[Array, "N corner"]]:
    """The corners around each row, their weights, and how far the row lies outside the range of each."""
    host = lattice_of(groups, knobs.shape[1])
    value, place = jnp.float32(host.value), jnp.float32(host.place)
    following, options = jnp.int32(host.following), jnp.int32(host.options)
    places = places_of(groups, knobs, jnp)
    wanted = jnp.cumsum(jnp.where(places < 0, 0.0, places)[:, host.columns], -1)

    # The tree, level by level. Arrays are [N, group, node]; a node's children round its length down and up.
    state = jnp.broadcast_to(jnp.int32(host.start)[None, :, None], (*wanted.shape[:2], 1))
    inside, fractions, overruns, lengths = jnp.zeros(state.shape, jnp.float32), [], [], []
    for level in range(wanted.shape[2]):
        target, last = wanted[..., level, None] - inside, options[state] - 1
        low = jnp.int32((place[state] <= target[..., None]).sum(-1) - 1).clip(0, jnp.maximum(last - 1, 0))
        high = jnp.minimum(low + 1, last)
        fraction = (target - place[state, low]) / jnp.where(last > 0, place[state, high] - place[state, low], 1.0)
        fractions.append(jnp.where((last == 0) | (fraction < 0), 0.0, jnp.where(fraction > 1, 1.0, fraction)))
        overruns.append(jnp.where(state > 0, jax.nn.relu(target - place[state, last]), 0.0))
        state, option = jnp.repeat(state, 2, -1), jnp.stack([low, high], -1).reshape(*state.shape[:2], 2 << level)
        lengths.append(value[state, option])
        inside, state = jnp.repeat(inside, 2, -1) + place[state, option], following[state, option]

    nodes = [2 ** len(group.columns) - 1 if group.depths or group.extent > 1 else 0 for group in groups] + [0]
    real = np.nonzero(np.arange(2 ** len(fractions) - 1)[None] < np.array(nodes)[:, None])
    every = jnp.concatenate(fractions, -1)
    order = jnp.argsort(-every[:, real[0], real[1]], 1)
    steps = jnp.pad(jnp.take_along_axis(every[:, real[0], real[1]], order, 1), ((0, 0), (1, 1)))
    weights = -jnp.diff(steps.at[:, 0].set(1.0), axis=1)

    # Corner c rounds up the c nodes with the largest fractions. Arrays are [N, group, corner].
    rank = jnp.full(every.shape, sum(nodes), jnp.int32).at[:, real[0], real[1]].set(jnp.int32(jnp.argsort(order, 1)))
    corner = jnp.arange(sum(nodes) + 1, dtype=jnp.int32)[None, None]
    node, chosen, outside = jnp.zeros((*rank.shape[:2], corner.size), jnp.int32), [], jax.nn.relu(-places).sum(1)
    for level, (overrun, length) in enumerate(zip(overruns, lengths)):
        outside = outside.reshape(len(knobs), -1) + jnp.take_along_axis(overrun, node, -1).sum(1)
        node = 2 * node + jnp.int32(jnp.take_along_axis(rank, node + 2**level - 1, -1) < corner)
        chosen.append(jnp.take_along_axis(length, node, -1))
    return jnp.concatenate(chosen, 1)[:, host.slot].swapaxes(1, 2), weights, outside
