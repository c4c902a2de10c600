"""A researcher's plugin file."""

import jax.numpy as jnp
import optax
import rax
from flax import nnx

import costmodel

trips = costmodel.FeatureSet("trips", ["log_trips"], lambda nests, machine: jnp.log2(nests.extent).sum(0)[None])


class Small(nnx.Module):
    def __init__(self, columns, rngs, width=8):
        self.hidden, self.output = nnx.Linear(len(columns), width, rngs=rngs), nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, rows, mask):
        return jnp.where(mask, self.output(nnx.relu(self.hidden(rows)))[:, 0], 0.0).sum()


def soft(scores, labels, *, where):
    return rax.softmax_loss(scores, labels, where=where)


quick = optax.adam(1e-2)
