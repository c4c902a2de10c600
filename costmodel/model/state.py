"""An NNX state as a table of arrays by path, which is how files and compiled programs hold it."""

from typing import Any

import jax

Weights = dict[str, Any]
"""A network's arrays by path. In a model, each has a leading axis over the ensemble's members."""


def flat(state: Any) -> Weights:
    leaves = jax.tree.leaves_with_path(state)
    return {".".join(str(part.key) for part in path if hasattr(part, "key")): leaf for path, leaf in leaves}


def filled(state: Any, weights: Weights) -> Any:
    """A state of the same structure, with these arrays."""
    return jax.tree.unflatten(jax.tree.structure(state), [weights[name] for name in flat(state)])
