"""Scoring a large batch a block at a time, gradient included.

A backward pass keeps some 70 kB for each schedule. For hundreds at once that leaves the cache, and past 32 MB the
allocator maps it afresh for each call, which takes as long as the arithmetic.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

Scorer = Callable[[Any, Float[Array, "knob N"]], Float[Array, " N"]]
"""From any arrays and a batch of knobs to a number for each schedule, which depends on no other's knobs."""


def in_blocks(scorer: Scorer, arrays: Any, knobs: Float[Array, "knob N"]) -> Float[Array, " N"]:
    """Compute `scorer(arrays, knobs)` a block of schedules at a time."""
    count, total = knobs.shape
    blocks = -(-total // (128 if jax.default_backend() == "cpu" else 16384))
    if blocks < 2:
        return scorer(arrays, knobs)
    size = -(-total // (16 * blocks)) * 16
    padded = jnp.pad(knobs, ((0, 0), (0, blocks * size - total)), constant_values=1)
    return _mapped(scorer, arrays, padded.reshape(count, blocks, size).swapaxes(0, 1)).reshape(-1)[:total]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mapped(scorer: Scorer, arrays: Any, knobs: Float[Array, "block knob N"]) -> Float[Array, "block N"]:
    return jax.lax.map(partial(scorer, arrays), knobs)


@partial(_mapped.defjvp, symbolic_zeros=True)
def _mapped_jvp(scorer: Scorer, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The derivative of a blocked batch.

    If only the knobs move, each block's backward pass follows its forward one, and only the slopes are kept.
    """
    leaves, tree = jax.tree.flatten(primals)
    moving = {n: leaf for n, leaf in enumerate(jax.tree.leaves(tangents)) if not isinstance(leaf, SymbolicZero)}

    def plain(moved: dict[int, Array]) -> Array:
        arrays, knobs = jax.tree.unflatten(tree, [moved.get(n, leaf) for n, leaf in enumerate(leaves)])
        return jax.lax.map(partial(scorer, arrays), knobs)

    def with_slopes(knobs: Array) -> tuple[Array, Array]:
        scores, back = jax.vjp(partial(scorer, primals[0]), knobs)
        return scores, back(jnp.ones_like(scores))[0]

    if list(moving) != [len(leaves) - 1]:
        return jax.jvp(plain, ({n: leaves[n] for n in moving},), (moving,))
    scores, slopes = jax.lax.map(with_slopes, primals[1])
    return scores, (slopes * tangents[1]).sum(1)
